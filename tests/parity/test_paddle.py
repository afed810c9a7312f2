"""Optional: runs where `paddlepaddle` is installed."""

import functools

import numpy as np
import pytest

from handgrad import ops
from rivals import assert_parity
from support import assert_close, normal

paddle = pytest.importorskip("paddle")
F = paddle.nn.functional
pytestmark = pytest.mark.usefixtures("x64")
compare = functools.partial(
    assert_parity, tensor=lambda a: paddle.to_tensor(a, stop_gradient=False), grad=paddle.grad
)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"padding": [1, 2, 0, 3], "dilation": 2}, {"padding": [(1, 2), (0, 3)], "dilation": 2}),
        ({"padding": "SAME", "dilation": 2}, {"padding": "same"}),
    ],
)
@pytest.mark.parametrize("groups", [1, 2, 4])
def test_conv_and_depthwise_conv(theirs, ours, groups):
    shared = {"stride": 2, "groups": groups}
    arrays = normal(0, (2, 4, 8, 7), (8, 4 // groups, 3, 2), 8)
    functions = functools.partial(ops.conv, **ours, **shared), functools.partial(F.conv2d, **theirs, **shared)
    compare(*functions, arrays, order=1 if groups == 4 else 2)  # Paddle has no depthwise double gradient


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [({"padding": 1, "output_padding": 1},) * 2, ({"padding": "SAME"}, {"padding": [(0, 1), (1, 1)]})],
)
@pytest.mark.parametrize("groups", [1, 2])
def test_transposed_conv(theirs, ours, groups):
    shared = {"stride": 2, "groups": groups}
    functions = (
        functools.partial(ops.conv_transpose, **ours, **shared),
        functools.partial(F.conv2d_transpose, **theirs, **shared),
    )
    compare(*functions, normal(0, (2, 4, 4, 5), (4, 3, 3, 3)), order=1)  # Paddle's CPU has no double gradient


@pytest.mark.parametrize("use_global_stats", [False, True])
def test_batch_norm(use_global_stats):
    *arrays, mean, root = normal(0, (3, 2, 4, 4), 2, 2, 2, 2)
    stats, running = ops.BatchNormStats(mean, root**2), [paddle.to_tensor(mean), paddle.to_tensor(root**2)]
    # Paddle rounds both numbers to float32, which holds these exactly.
    ours = functools.partial(
        ops.batch_norm, stats=stats, training=not use_global_stats, decay=0.75, eps=2**-16
    )
    options = {"training": True, "momentum": 0.75, "epsilon": 2**-16, "use_global_stats": use_global_stats}
    compare(lambda *a: ours(*a)[0], lambda x, *affine: F.batch_norm(x, *running, *affine, **options), arrays)
    assert_close(ours(*arrays)[1], [tensor.numpy() for tensor in running])


@pytest.mark.parametrize("name", ["binary_cross_entropy", "binary_cross_entropy_with_logits"])
def test_cross_entropy(name):
    x, target, weight = np.random.default_rng(0).uniform(0.05, 0.95, (3, 4, 3))
    theirs = functools.partial(
        getattr(F, name), label=paddle.to_tensor(target), weight=paddle.to_tensor(weight)
    )
    ours = functools.partial(getattr(ops, name), target=target, weight=weight)
    compare(ours, theirs, [x], order=1)  # Paddle's losses have no double gradient
