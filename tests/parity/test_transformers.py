"""Transformers' own results: a saved ResNet's logits and preprocessing, and a Mamba block's convolution."""

import jax
import numpy as np
import pytest
from PIL import Image

from handgrad import ops
from handgrad.models import load_model
from support import assert_close

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")


@pytest.mark.parametrize("layer_type", ["basic", "bottleneck"])
def test_a_saved_resnet_gives_its_own_logits(tmp_path, layer_type):
    torch.manual_seed(0)
    sizes = {"embedding_size": 8, "hidden_sizes": [8, 16, 16], "depths": [1, 2, 1]}
    config = transformers.ResNetConfig(layer_type=layer_type, id2label=dict(enumerate("abc")), **sizes)
    theirs = transformers.ResNetForImageClassification(config).eval()
    for tensor in theirs.state_dict().values():
        if tensor.ndim == 1:
            tensor.uniform_(0.5, 1)
    processor = transformers.ConvNextImageProcessorPil(
        size={"shortest_edge": 20}, crop_pct=0.8, image_std=0.3
    )
    theirs.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)

    photo = Image.fromarray(np.random.default_rng(0).integers(0, 256, (40, 56, 3), np.uint8))
    model, inputs = load_model(tmp_path), processor(photo, return_tensors="pt")
    np.testing.assert_allclose(model.preprocess(photo), inputs.pixel_values.permute(0, 2, 3, 1), atol=1e-5)
    expected = theirs(**inputs).logits.detach()
    np.testing.assert_allclose(jax.jit(model.apply)(model.preprocess(photo)), expected, rtol=1e-4, atol=1e-4)
    assert model.classes == list("abc")


def test_the_convolution_of_a_mamba_block():
    """Hooks on the projections around it see its input and its result, for a prompt and then a token."""
    torch.manual_seed(0)
    config = transformers.MambaConfig(vocab_size=16, hidden_size=8, num_hidden_layers=1)
    model = transformers.MambaModel(config).eval()
    mixer, inputs, results = model.layers[0].mixer, [], []
    mixer.conv1d.bias.data.normal_()
    mixer.in_proj.register_forward_hook(lambda _, __, projected: inputs.append(projected))
    mixer.x_proj.register_forward_pre_hook(lambda _, arguments: results.append(arguments[0]))
    cache = model(torch.randint(16, (2, 9)), use_cache=True).cache
    dy, leaves = torch.randn(2, 9, 16), (inputs[0], mixer.conv1d.weight, mixer.conv1d.bias)
    dprojected, *gradients = torch.autograd.grad(results[0], leaves, dy)
    model(torch.randint(16, (2, 1)), cache=cache, use_cache=True)

    def layer(*arrays):
        return ops.causal_conv(*arrays, activation=jax.nn.silu, layout="NLC")

    prompt, token = (projected.detach().numpy()[..., :16] for projected in inputs)  # the rest is the gate
    parameters = [leaf.detach().numpy() for leaf in leaves[1:]]
    y, pullback, state = jax.vjp(layer, prompt, *parameters, has_aux=True)
    assert_close(pullback(dy.numpy()), [dprojected[..., :16], *gradients], 1e-5)
    assert_close([y, layer(token, *parameters, state)[0]], [each.detach() for each in results], 1e-5)
