"""Optional: the porting table's recipes, where `keras` is installed."""

import os

import pytest

from handgrad import ops
from support import assert_close, normal

os.environ.setdefault("KERAS_BACKEND", "jax")
layers = pytest.importorskip("keras").layers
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


def test_batch_norm():
    layer = layers.BatchNormalization(momentum=0.8)
    expected = layer(X, training=True), layer.get_weights()[2:]
    stats = ops.BatchNormStats.init(4)
    assert_close(
        ops.batch_norm(X, stats=stats, training=True, decay=0.8, eps=1e-3, layout="NHWC"), expected, 1e-5
    )
