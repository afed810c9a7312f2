"""Optional: the porting table's recipes, where `keras` is installed."""

import os
import re
from pathlib import Path

import jax
import pytest

from handgrad import ops
from support import assert_close, normal

os.environ.setdefault("KERAS_BACKEND", "jax")
keras = pytest.importorskip("keras")
layers = keras.layers
(X,) = normal(0, (2, 6, 7, 4), dtype="float32")
OPTIONS = {"stride": 2, "layout": "channels_last"}


@pytest.mark.parametrize("padding", ["same", "valid"])
@pytest.mark.parametrize("k", [3, 4])
def test_convolutions(padding, k):
    for layer, operator, order in [
        (layers.Conv2D, ops.conv, "HWIO"),
        (layers.Conv2DTranspose, ops.conv_transpose, "HWOI"),
    ]:
        layer = layer(6, k, 2, padding)
        y = layer(X)
        assert_close(
            operator(X, *layer.get_weights(), padding=padding, kernel_layout=order, **OPTIONS), y, 1e-5
        )
    layer = layers.DepthwiseConv2D(k, 2, padding, depth_multiplier=2)
    y, kernel = layer(X), layer.get_weights()[0].reshape(k, k, 1, 8)
    assert_close(ops.conv(X, kernel, padding=padding, groups=4, kernel_layout="HWIO", **OPTIONS), y, 1e-5)


@pytest.mark.parametrize(("padding", "options"), [("valid", {"output_padding": 1}), ("same", {})])
def test_a_transposed_kernel_smaller_than_its_stride(padding, options):
    layer = layers.Conv2DTranspose(6, 2, 3, padding)
    y, options = layer(X), OPTIONS | options | {"stride": 3, "padding": padding}
    assert_close(ops.conv_transpose(X, *layer.get_weights(), kernel_layout="HWOI", **options), y, 1e-5)


@pytest.mark.parametrize("is_built", [True, False])
def test_a_model_under_accelerate_keeps_its_state(is_built):
    def make():
        keras.utils.set_random_seed(0)
        model = keras.Sequential([layers.Conv2D(3, 3), layers.BatchNormalization(), layers.Dropout(0.5)])
        if is_built:
            model.build(X.shape)
        return model

    stock, model = make(), make()
    for _ in range(2):
        assert_close(ops.accelerate(model)(X, training=True), stock(X, training=True), 1e-5)
    assert_close([model(X), model.get_weights()], [stock(X), stock.get_weights()], 1e-5)
    variables = [
        [v.value for v in part] for part in (model.trainable_variables, model.non_trainable_variables)
    ]
    step = jax.make_jaxpr(lambda *a: ops.accelerate(model.stateless_call)(*a, training=True))(*variables, X)
    assert "conv_general_dilated[" not in str(step)


def test_batch_norm():
    layer = layers.BatchNormalization(momentum=0.8)
    expected = layer(X, training=True), layer.get_weights()[2:]
    stats = ops.BatchNormStats.init(4)
    assert_close(
        ops.batch_norm(X, stats=stats, training=True, decay=0.8, eps=1e-3, layout="NHWC"), expected, 1e-5
    )


def test_the_manuals_sync_batch_norm_layer():
    """Its block is marked `py`, so that the page's other examples run without Keras."""
    page = (Path(__file__).parents[2] / "docs/frameworks.md").read_text("utf-8")
    blocks, names = re.findall(r"^```py\w*\n(.*?)^```", page, re.DOTALL | re.MULTILINE), {}
    exec(blocks[0] + blocks[-1], names)
    stock = layers.BatchNormalization(momentum=0.9, epsilon=1e-5)
    models = [keras.Sequential([keras.Input(X.shape[1:]), norm]) for norm in (names["KerasNorm"](), stock)]
    for model in models:
        model.compile(keras.optimizers.SGD(0.5), "mse")
        model.fit(X, X**2, epochs=2, verbose=0)
    assert_close(*(model.get_weights() for model in models), 1e-5)
