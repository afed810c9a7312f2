"""Small inputs that users of other libraries trip over, with their right values."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from handgrad import ops
from support import assert_close, value_and_grads

K = jnp.array([[[1.0, 10.0, 100.0]]])
INF, NAN = np.inf, np.nan


def signal(*values):
    return jnp.array([[values]], float)


def column(*values, dtype="float32"):
    return jnp.array(values, dtype)[..., None]


def test_padding_0_crops_nothing():
    assert ops.conv_transpose(jnp.ones((1, 1, 4, 4)), jnp.ones((1, 1, 4, 4)), stride=4).shape == (
        1,
        1,
        16,
        16,
    )


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [1, 10, 102, 20, 200]),
        ({"padding": 1, "output_padding": 1}, [10, 102, 20, 200]),
        ({"padding": 1, "output_size": 4}, [10, 102, 20, 200]),
        ({"padding": "same"}, [1, 10, 102, 20]),
        ({"padding": "same_lower"}, [10, 102, 20, 200]),
    ],
)
def test_transposed_orientation_and_cropping(options, expected):
    assert ops.conv_transpose(signal(1, 2), K, stride=2, **options).ravel().tolist() == expected


def test_transposed_groups():
    x, w = jnp.array([[1.0, 2], [3, 4]]), jnp.array([[[1.0, 10]], [[100, 1000]]])
    assert ops.conv_transpose(x, w, stride=2, groups=2).tolist() == [[1, 10, 2, 20], [300, 3000, 400, 4000]]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"padding": 1, "padding_mode": "circular"}, [214, 321, 432, 143]),
        ({"padding": 1, "padding_mode": "reflect"}, [212, 321, 432, 343]),
        ({"padding": 1, "padding_mode": "replicate"}, [211, 321, 432, 443]),
        ({"padding": "SAME", "stride": 2}, [321, 43]),
        ({"padding": "causal"}, [100, 210, 321, 432]),
    ],
)
def test_padding_modes_and_names(options, expected):
    assert ops.conv(signal(1, 2, 3, 4), K, **options).ravel().tolist() == expected


def test_empty_batch():
    arguments = jnp.ones((0, 4, 5, 5)), jnp.ones((4, 3, 3, 3)), jnp.ones(6)
    y = jnp.ones((0, 6, 11, 11))
    found = value_and_grads(lambda *a: ops.conv_transpose(*a, stride=2, groups=2), arguments, y)
    assert_close(found, (y, [0 * argument for argument in arguments]))


@pytest.mark.parametrize(("start", "dtype", "tolerance"), [(10000, "float32", 1e-6), (300, "float16", 1e-3)])
def test_large_means(start, dtype, tolerance):
    y, _ = ops.batch_norm(column(*range(start, start + 4), dtype=dtype), training=True)
    assert y.dtype == dtype
    assert_close(y, column(-1.341635, -0.447212, 0.447212, 1.341635), tolerance)


@pytest.mark.parametrize(("unbiased", "var"), [(False, 2.091667), (True, 2.2)])
def test_running_statistics(unbiased, var):
    x = jnp.arange(12.0).reshape(2, 1, 2, 3)
    _, stats = ops.batch_norm(x, stats=ops.BatchNormStats.init(1), training=True, unbiased=unbiased)
    assert_close([part.item() for part in stats], [0.55, var], 1e-6)


def test_nan_under_a_mask():
    x, mask = jnp.array([[[1, 2, 3]], [[NAN] * 3]]), jnp.array([True, False])
    y, (dx,) = value_and_grads(lambda x: ops.batch_norm(x, training=True, mask=mask)[0], (x,), x**2)
    assert_close(y, np.array([[[-1.224736, 0, 1.224736]], [[0, 0, 0]]]), 1e-6)
    assert np.isfinite(dx).all() and not dx[1].any()


@pytest.mark.parametrize(("order", "expected"), [(1, 0.353553), (2, -0.530330), (3, 0.795495)])
def test_higher_derivatives_in_every_mix_of_modes(order, expected):
    for transforms in itertools.product([jax.jacfwd, jax.grad], repeat=order):

        def function(t):
            return ops.batch_norm(jnp.array([[t], [-t]]), training=True, eps=1)[0][0, 0]

        for transform in transforms:
            function = transform(function)
        assert_close(jax.jit(function)(1.0), expected, 1e-6)


def pooled(x, mask):
    def normalise(x, mask):
        stats = ops.BatchNormStats.init(1)
        return ops.sync_batch_norm(x, stats=stats, axis_name="d", training=True, decay=0, mask=mask)

    return jax.pmap(normalise, "d")(x, jnp.array(mask, bool))


def test_uneven_devices():
    x, mask = column([1, 2, 3], [10, NAN, NAN]), [[1, 1, 1], [1, 0, 0]]
    assert_close(pooled(x, mask)[1], [column(4, 4), column(12.5, 12.5)], 1e-6)
    gradient = jax.grad(lambda x: pooled(x, mask)[0][1, 0, 0])(x)
    assert_close(gradient, column([0.031113, -0.002828, -0.036770], [0.008485, 0, 0]), 1e-6)


@pytest.mark.parametrize(("first", "mean", "var"), [([1, 1, 1], 2, 2 / 3), ([0, 0, 0], 0, 1)])
def test_empty_devices(first, mean, var):
    _, stats = pooled(column([1, 2, 3], [10, 20, 30]), [first, [0, 0, 0]])
    assert_close(stats, [column(mean, mean), column(var, var)], 1e-6)


@pytest.mark.parametrize(
    ("operator", "inputs", "target", "options", "loss", "gradient"),
    [
        (ops.binary_cross_entropy_with_logits, [-INF, INF, -INF], [0, 1, 0.9], {}, [0, 0, INF], [0, 0, -0.9]),
        (
            ops.binary_cross_entropy_with_logits,
            [0, -120],
            [0, 1],
            {"pos_weight": 3},
            [0.693147, 360],
            [0.5, -3],
        ),
        (ops.binary_cross_entropy, [0, 1, 0, 1], [0, 1, 1, 0], {}, [0, 0, 100, 100], [0, 0, -1e12, 1e12]),
    ],
)
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_extreme_losses(operator, inputs, target, options, loss, gradient, dtype):
    def function(inputs):
        return operator(inputs, jnp.array(target), reduction="none", **options)

    value, (slope,) = value_and_grads(function, (jnp.array(inputs, dtype),), jnp.ones(len(inputs)))
    np.testing.assert_allclose(value, loss, rtol=1e-6)
    np.testing.assert_allclose(slope, jnp.array(gradient).astype(dtype), rtol=1e-6)


def test_forward_mode():
    def loss(logit):
        return ops.binary_cross_entropy_with_logits(logit, 1)

    assert jax.jvp(loss, (0.0,), (1.0,))[1] == -0.5
    assert jax.hessian(loss)(0.0) == 0.25


def test_silent_broadcast():
    with pytest.raises(ValueError, match=r"\(4, 1\).*\(4,\)"):
        ops.binary_cross_entropy_with_logits(jnp.zeros((4, 1)), jnp.zeros(4))


def test_forgotten_layout():
    with pytest.raises(ValueError, match="pass layout='channels_last'"):
        ops.conv(jnp.zeros((1, 8, 8, 3)), jnp.zeros((4, 3, 3, 3)))
