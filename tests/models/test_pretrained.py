from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from PIL import Image

from handgrad.models import load_weights, resnet, save_weights

KEY = jax.random.key(0)
infer = jax.jit(lambda params, state, x: resnet.apply(params, state, x, training=False)[0])


def pytorch_logits(tensors, images):
    torch = pytest.importorskip("torch")
    functional = torch.nn.functional
    t = {name: torch.tensor(np.asarray(x)) for name, x in tensors.items()}

    def unit(x, conv, norm, stride=1):
        w = t[f"{conv}.weight"]
        x = functional.conv2d(x, w, None, stride, w.shape[-1] // 2, 1, x.shape[1] // w.shape[1])
        parts = (t[f"{norm}.{part}"] for part in ("running_mean", "running_var", "weight", "bias"))
        return functional.batch_norm(x, *parts)

    x = unit(torch.tensor(images).permute(0, 3, 1, 2), "conv1", "bn1", 2)
    x = functional.max_pool2d(x.relu(), 3, 2, 1)
    for b in sorted({name[:8] for name in t if name.startswith("layer")}):
        stride = 2 if b in ("layer2.0", "layer3.0", "layer4.0") else 1
        if f"{b}.conv3.weight" in t:
            y = unit(unit(x, f"{b}.conv1", f"{b}.bn1").relu(), f"{b}.conv2", f"{b}.bn2", stride)
            y = unit(y.relu(), f"{b}.conv3", f"{b}.bn3")
        else:
            y = unit(unit(x, f"{b}.conv1", f"{b}.bn1", stride).relu(), f"{b}.conv2", f"{b}.bn2")
        if f"{b}.downsample.0.weight" in t:
            x = unit(x, f"{b}.downsample.0", f"{b}.downsample.1", stride)
        x = (x + y).relu()
    return functional.linear(x.mean((2, 3)), t["fc.weight"], t["fc.bias"]).numpy()


def random_resnet(depth, **options):
    """With no zero scale to hide a block."""
    random = np.random.default_rng(0)

    def fill(x):
        values = random.uniform(0.3, 1, x.shape) if x.ndim == 1 else random.normal(size=x.shape)
        return (values / np.sqrt(np.prod(x.shape[1:]))).astype(np.float32)

    return jax.tree.map(
        fill, jax.eval_shape(partial(resnet.init, depth=depth, num_classes=7, **options), KEY)
    )


def images(side):
    return np.random.default_rng(1).standard_normal((2, side, side, 3), np.float32)


@pytest.mark.parametrize("name", ["timm/resnet18.a1_in1k", "timm/resnet50.a1_in1k"])
def test_hub_weights_give_pytorchs_logits(name):
    pytest.importorskip("torch")
    import huggingface_hub

    try:
        file = huggingface_hub.hf_hub_download(name, "model.safetensors")
    except Exception as error:
        pytest.skip(f"the hub is unavailable: {error}")
    expected = pytorch_logits(safetensors.numpy.load_file(file), images(224))
    np.testing.assert_allclose(infer(*resnet.load_pretrained(name), images(224)), expected, atol=1e-3, rtol=0)


def test_resnext_from_a_file_gives_pytorchs_logits(tmp_path):
    params, state = random_resnet(50, width=8, groups=4)
    expected = pytorch_logits(params | state, images(45))
    safetensors.numpy.save_file(params | state, tmp_path / "next.safetensors")
    logits = infer(*resnet.load_pretrained(str(tmp_path / "next.safetensors")), images(45))
    np.testing.assert_allclose(logits, expected, atol=1e-4 * np.abs(expected).max())


def test_folding_keeps_the_logits_and_survives_a_file(tmp_path):
    params, state = random_resnet(10, width=4)
    save_weights(tmp_path / "model.safetensors", *jax.jit(resnet.fold_batch_norms)(params, state))
    folded, no_state = resnet.load_pretrained(tmp_path)
    assert no_state == {} and not any("bn" in name or "downsample.1" in name for name in folded)
    np.testing.assert_allclose(infer(folded, {}, images(32)), infer(params, state, images(32)), atol=1e-5)


def test_a_new_head_leaves_the_rest_alone():
    params, _ = random_resnet(10, width=4)
    replaced = resnet.replace_head(KEY, params, 3)
    assert {name for name in params if replaced[name] is not params[name]} == {"fc.weight", "fc.bias"}
    assert (replaced["fc.weight"].shape, params["fc.weight"].shape) == ((3, 32), (7, 32))


def test_16_bit_files_load_as_float32(tmp_path):
    params, state = jax.tree.map(lambda x: x.astype(jnp.bfloat16), random_resnet(10, width=4))
    save_weights(tmp_path / "model.safetensors", params, state)
    loaded = resnet.load_pretrained(tmp_path)[0]["fc.weight"]
    assert loaded.dtype == np.float32
    np.testing.assert_array_equal(loaded, params["fc.weight"].astype(np.float32))


@pytest.mark.parametrize(
    ("missing", "misshapen"),
    [
        (["conv1.weight", "layer3.1.bn2.running_var"], ["layer2.0.conv1.weight"]),
        (["fc.bias", "layer4.1.conv1.weight"], ["conv1.weight", "layer1.0.conv2.weight", "bn1.bias"]),
    ],
)
def test_a_faulty_file_gets_exactly_its_faults_listed(tmp_path, missing, misshapen):
    params, state = random_resnet(18, width=4)
    tensors = {n: x[:-1] if n in misshapen else x for n, x in (params | state).items() if n not in missing}
    save_weights(tmp_path / "model.safetensors", tensors | {"se.weight": np.ones(1)}, {})
    with pytest.raises(ValueError) as caught:
        resnet.load_pretrained(tmp_path)
    listed = {tuple(line.split()[:2]) for line in str(caught.value).splitlines()[1:]}
    expected = [("missing:", n) for n in missing] + [("misshapen:", n) for n in misshapen]
    assert listed == {*expected, ("unexpected:", "se.weight")}


def test_unreadable_files_are_refused(tmp_path):
    path = tmp_path / "model.safetensors"
    with pytest.raises(FileNotFoundError, match=r"absent\.safetensors"):
        resnet.load_pretrained("weights/absent.safetensors")
    safetensors.numpy.save_file({"a": np.ones(99)}, path, {"handgrad_format_version": "2"})
    with pytest.raises(ValueError, match="format version 2"):
        load_weights(path)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match="not a whole safetensors file"):
        load_weights(path)


def test_preprocess_resizes_crops_and_normalises(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (300, 400, 3), np.uint8)
    Image.fromarray(pixels).save(tmp_path / "photo.png")
    resized = np.asarray(Image.fromarray(pixels).resize((313, 235), Image.Resampling.BICUBIC))
    expected = (resized[6:230, 44:268] / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    for given in (pixels, pixels[None], [Image.fromarray(pixels)], tmp_path / "photo.png"):
        np.testing.assert_allclose(resnet.preprocess(given), expected[None], atol=1e-5)
    with pytest.raises(TypeError, match="uint8"):
        resnet.preprocess(pixels / 255)
