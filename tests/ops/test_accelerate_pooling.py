import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from handgrad import ops
from support import assert_close, normal


def pool(operation, window, strides, padding="SAME", **options):
    start = {lax.max: -np.inf, lax.min: np.inf, lax.add: 0.0}[operation]
    return lambda x: lax.reduce_window(x, start, operation, window, strides, padding, **options)


def with_gradient(function):
    return jax.value_and_grad(lambda x: jnp.sin(function(x)).sum())


@pytest.mark.parametrize(
    ("shape", "function"),
    [
        ((2, 5, 8), pool(lax.max, (1, 3, 1), (1, 2, 1))),
        ((8, 4, 3), pool(lax.max, (1, 2, 2), (1, 2, 1), "VALID")),
        ((2, 5, 8), pool(lax.add, (1, 3, 1), (1, 2, 1), [(0, 0), (2, 1), (0, 0)])),
    ],
)
def test_pools_and_their_gradients_are_replaced_and_equal_even_on_ties(shape, function):
    x = normal(0, shape, dtype=np.float32)[0].round()
    expected = jax.jit(with_gradient(function))(x)
    for step in (with_gradient(ops.accelerate(function)), ops.accelerate(with_gradient(function))):
        traced = jax.jit(step).trace(x)
        assert "reduce_window" not in str(traced.jaxpr) and "select_and_scatter" not in str(traced.jaxpr)
        assert_close(traced.lower().compile()(x), expected, 1e-6)


@pytest.mark.parametrize(
    ("shape", "function"),
    [
        ((2, 5, 3), pool(lax.max, (1, 3, 1), (1, 1, 1))),  # few channels
        ((2, 8, 5), pool(lax.add, (1, 1, 3), (1, 1, 1))),  # a sum with channels first
        ((2, 5, 8), with_gradient(pool(lax.min, (1, 3, 1), (1, 1, 1)))),
        ((2, 5, 8), pool(lax.max, (1, 2, 1), (1, 1, 1), [(0, 0), (2, 0), (0, 0)])),  # a window of padding
        ((2, 5, 8), pool(lax.add, (1, 2, 1), (1, 1, 1), "VALID", base_dilation=(1, 2, 1))),
    ],
)
def test_other_windows_stay_as_they_are(shape, function):
    assert "handgrad" not in str(jax.make_jaxpr(ops.accelerate(function))(np.ones(shape, np.float32)))
