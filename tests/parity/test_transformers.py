"""ResNets that Transformers saved, against its own logits and preprocessing."""

import jax
import numpy as np
import pytest
from PIL import Image

from handgrad.models import load_model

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
