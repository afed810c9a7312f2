"""What pooling and resizing lower to."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from handgrad import ops
from support import lowered

OPERATORS = {
    "max": lambda x, n=3: ops.max_pool(x, n, stride=2, padding="same"),
    "avg": lambda x, n=3: ops.avg_pool(x, n, stride=2, padding="same"),
    "adaptive_max": lambda x, n=3: ops.adaptive_max_pool(x, 3),
    "resize": lambda x, n=3: ops.resize(x, 7, method="bicubic", antialias=True),
}


def with_gradient(name, *arguments):
    return jax.value_and_grad(lambda x: jnp.sin(OPERATORS[name](x, *arguments)).sum())


@pytest.mark.parametrize("name", ["max", "resize"])
def test_an_empty_batch(name):
    total, dx = jax.jit(with_gradient(name))(np.ones((0, 2, 5, 5), np.float32))
    assert (total, dx.shape) == (0, (0, 2, 5, 5))


@pytest.mark.parametrize("name", ["max", "resize"])
def test_the_program_grows_with_neither_the_image_nor_the_window(name):
    small, large = (
        lowered(with_gradient(name, n), jax.ShapeDtypeStruct((2, 8, size, size), "float32")).count("\n")
        for n, size in [(40, 100), (400, 1000)]
    )
    assert large < 1.2 * small


@pytest.mark.parametrize("name", OPERATORS)
def test_accelerators_neither_loop_nor_round(name):
    x = jax.ShapeDtypeStruct((2, 8, 64, 64), "float32")
    gpu, tpu = (lowered(with_gradient(name, 20), x, platform=platform) for platform in ("cuda", "tpu"))
    assert "stablehlo.while" not in gpu + tpu and "stablehlo.case" not in gpu
    assert all("HIGHEST" in line for line in (gpu + tpu).splitlines() if "dot_general" in line)


def test_a_linear_operator_can_be_transposed():
    x, dy = jnp.zeros((1, 1, 2)), jnp.array([[[1.0, 2.0, 3.0, 4.0]]])
    assert jax.linear_transpose(lambda x: ops.resize(x, 4), x)(dy)[0].tolist() == [[[3, 7]]]
