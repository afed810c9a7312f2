"""The ResNet as a backbone: its stages, frozen and dilated, and weights that have no head."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from handgrad.models import load_model, resnet, save_weights
from handgrad.models._resnet_plan import DEPTHS
from support import assert_close, normal

KEY = jax.random.key(0)
ALL = (1, 2, 3, 4)


def tiny(depth=10, **options):
    """With no zero scale to hide a block."""
    rng = np.random.default_rng(0)

    def fill(x):
        values = rng.uniform(0.3, 1, x.shape) if x.ndim == 1 else rng.normal(size=x.shape)
        return (values / np.sqrt(np.prod(x.shape[1:]))).astype(np.float32)

    return jax.tree.map(
        fill, jax.eval_shape(functools.partial(resnet.init, depth=depth, width=4, **options), KEY)
    )


def features(params, state, x, training=False, **options):
    return jax.jit(functools.partial(resnet.features, training=training, **options))(params, state, x)


@pytest.mark.usefixtures("quick_compiles")
def test_a_pretrained_resnet_50_has_pytorchs_stages_and_gradients(x64):
    """In float64, where no ReLU's sign is left to rounding."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    from handgrad.models._hub_configs import timm_name

    try:
        params, state = resnet.load_pretrained("microsoft/resnet-50")
    except OSError as error:
        pytest.skip(f"the hub is unavailable: {error}")
    theirs = transformers.ResNetModel.from_pretrained("microsoft/resnet-50").double().train()
    for part in (theirs.embedder, theirs.encoder.stages[0]):
        part.eval().requires_grad_(False)
    (x,) = normal(0, (2, 64, 64, 3))
    maps = theirs(torch.tensor(x).permute(0, 3, 1, 2), output_hidden_states=True).hidden_states[1:]
    sum(y.sin().mean() for y in maps).backward()

    def loss(params, state):
        maps, state = resnet.features(params, state, x, training=True, stages=ALL, frozen_stages=1)
        return sum(jnp.sin(y).mean() for y in maps), (maps, state)

    wide = jax.tree.map(lambda w: np.asarray(w, float), (params, state))
    gradients, (found, new_state) = jax.jit(jax.grad(loss, has_aux=True))(*wide)
    assert_close(found, [y.detach().permute(0, 2, 3, 1).numpy() for y in maps], 1e-9)
    for name, tensor in theirs.named_parameters():
        if tensor.requires_grad:
            assert_close(gradients[timm_name(name)], tensor.grad.numpy(), 1e-8)
        else:
            assert not gradients[timm_name(name)].any()
    buffers = {timm_name(name): x.numpy() for name, x in theirs.named_buffers() if "running" in name}
    assert_close(new_state, buffers, 1e-7)


@pytest.mark.usefixtures("quick_compiles")
@pytest.mark.parametrize(
    ("depth", "output_stride", "folded"), [(18, 8, False), (50, 8, True), (50, 16, False)]
)
def test_a_dilated_map_holds_the_strided_one(depth, output_stride, folded, monkeypatch):
    monkeypatch.setitem(DEPTHS, depth, (1, 1, 2, 2))
    weights, (x,) = tiny(depth), normal(0, (1, 97, 70, 3), dtype="float32")
    weights = jax.jit(resnet.fold_batch_norms)(*weights) if folded else weights
    strided, dilated = (features(*weights, x, stages=ALL, output_stride=n)[0] for n in (32, output_stride))
    strides = [min(2 * 2**stage, output_stride) for stage in ALL]
    assert [y.shape[1] for y in dilated] == [-(-97 // n) for n in strides]
    steps = [2 * 2**stage // n for stage, n in zip(ALL, strides)]
    assert_close([y[:, ::step, ::step] for y, step in zip(dilated, steps)], strided, 1e-5)


@pytest.mark.usefixtures("quick_compiles")
@pytest.mark.parametrize(("frozen", "first"), [(None, "bn1"), (0, "layer1"), (2, "layer3")])
def test_what_is_frozen_and_what_is_not_run(frozen, first):
    (params, state), (x,) = tiny(), normal(0, (2, 32, 32, 3), dtype="float32")

    def loss(params):
        maps, new = resnet.features(params, state, x, training=True, stages=[3, 1], frozen_stages=frozen)
        assert [y.shape[-1] for y in maps] == [16, 4]
        return jnp.sin(maps[0]).sum(), new

    gradients, new = jax.jit(jax.grad(loss, has_aux=True))(params)
    assert {n for n in params if gradients[n].any()} == {
        n for n in params if first <= n < "layer4" and "fc" not in n
    }
    assert {n for n in state if (new[n] != state[n]).any()} == {n for n in state if first <= n < "layer4"}


@pytest.mark.parametrize(
    "options",
    [
        *({"stages": each} for each in ((0, 1), (5,), (), 4, "1", (1.0,))),
        *({"frozen_stages": each} for each in (-1, 5, True)),
        {"output_stride": 4},
    ],
    ids=str,
)
def test_refusals(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must be"):
        resnet.features(*tiny(), np.ones((1, 32, 32, 3), "float32"), training=False, **options)


@pytest.mark.parametrize("depth", [18, 50])
def test_weights_with_no_head(tmp_path, depth):
    params, state = tiny(depth)
    body = {name: x for name, x in params.items() if not name.startswith("fc.")}
    save_weights(tmp_path / "model.safetensors", body, state)
    loaded = resnet.load_pretrained(tmp_path)
    assert_close(loaded, (body, state), 0)
    assert resnet.replace_head(KEY, loaded[0], 3)["fc.weight"].shape == (3, params["fc.weight"].shape[1])
    with pytest.raises(ValueError, match=r"no head.*replace_head"):
        resnet.apply(*loaded, np.ones((1, 32, 32, 3), "float32"), training=False)
    with pytest.raises(ValueError, match=r"no head.*load_pretrained"):
        load_model(tmp_path)


@pytest.mark.usefixtures("quick_compiles")
@pytest.mark.parametrize("name", ["ResNetModel", "ResNetBackbone"])
def test_transformers_resnets_with_no_head(tmp_path, name):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 2])
    theirs, (x,) = getattr(transformers, name)(config).eval(), normal(0, (1, 32, 32, 3), dtype="float32")
    theirs.save_pretrained(tmp_path)
    expected = theirs(torch.tensor(x).permute(0, 3, 1, 2), output_hidden_states=True).hidden_states[-1]
    found, _ = features(*resnet.load_pretrained(tmp_path), x)
    assert_close(found, expected.detach().permute(0, 2, 3, 1).numpy(), 1e-5)
