"""Convolutions under a sharded `jit`: what each device gets, and what crosses between them."""

import collections
import functools
import re

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from benchmarks.layers import Layer, with_gradients
from handgrad import ops
from handgrad.ops._core.choice import Choice, use
from support import assert_close, normal, without_llvm_passes

pytestmark = pytest.mark.usefixtures("x64")


def collectives(program):
    return collections.Counter(re.findall(r" (all-[a-z-]+|collective-permute)\(", program.as_text()))


def one_by_one(function, *arrays):
    return jnp.stack([function(*(array[i] for array in arrays)) for i in range(len(arrays[0]))])


@pytest.mark.parametrize("names", ["a", ("a", "b")])
@pytest.mark.parametrize("operator", [ops.conv, ops.conv_transpose])
def test_examples_with_weights_of_their_own_stay_on_their_devices(operator, names):
    def layer(x, w):
        return operator(x, w, stride=2, padding=1)

    x, w = normal(0, (8, 4, 6, 5), (8, 4, 4, 3, 3))
    (dy,) = normal(1, jax.eval_shape(jax.vmap(layer), x, w).shape)
    expected = jax.jit(with_gradients(lambda *arrays: one_by_one(layer, *arrays)))(x, w, dy)
    with jax.set_mesh(jax.make_mesh((2, 2), ("a", "b"), (AxisType.Explicit,) * 2)):
        arrays, step = jax.device_put((x, w, dy), P(names)), with_gradients(jax.vmap(layer))
        program = jax.jit(step).lower(*arrays).compile()
        assert_close(program(*arrays), expected)
        assert not collectives(program)
        assert "plain" not in {row.method for row in ops.explain(step, *arrays).rows}


@pytest.mark.parametrize("groups", [8, 2], ids=["whole groups", "parts of groups"])
@pytest.mark.parametrize("operator", [ops.conv, ops.conv_transpose])
def test_split_channels(operator, groups):
    def step(x, w, bias):
        return jax.value_and_grad(lambda *a: jnp.sin(operator(*a, groups=groups)).sum(), (0, 1, 2))(
            x, w, bias
        )

    arrays = normal(0, (1, 16, 6, 5), (16, 16 // groups, 3, 3), (16,))
    expected = jax.jit(step)(*arrays)
    with jax.set_mesh(jax.make_mesh((4,), ("d",), (AxisType.Explicit,))):
        arrays = jax.device_put(arrays, [P(None, "d"), P("d"), P("d")])
        program = jax.jit(step).lower(*arrays).compile()
        assert_close(program(*arrays), expected)
    assert (collectives(program) == {"all-reduce": 1}) == (groups == 8)


@pytest.mark.parametrize(
    ("maps", "of_x", "of_w"),
    [(2, P("a", "b"), P("a", "b")), (1, P("a", "b"), P("a")), (1, P("a", None, "b"), P("a"))],
    ids=["another vmap", "the batch", "the groups"],
)
def test_a_second_split_inside_a_split_vmap(maps, of_x, of_w):
    def step(x, w):
        layer = functools.partial(ops.conv, groups=2)
        for _ in range(maps):
            layer = jax.vmap(layer)
        gradients = jax.grad(lambda *arrays: jnp.sin(layer(*arrays)).sum(), (0, 1))(x, w)
        return gradients, jax.jvp(layer, (x, w), (x, w))

    arrays = normal(0, (2, 4, 4, 7), (*(2, 4)[:maps], 6, 2, 3))
    expected = jax.jit(step)(*arrays)
    with jax.set_mesh(jax.make_mesh((2, 2), ("a", "b"), (AxisType.Explicit,) * 2)):
        assert_close(jax.jit(step)(*jax.device_put(arrays, [of_x, of_w])), expected)


@pytest.mark.parametrize("platform", ["gpu", "tpu"])
@pytest.mark.parametrize(
    "layer",
    [
        Layer("tiny", 8, 4, 6, (4, 4), 5, 2, 2),
        Layer("patches", 8, 3, 6, (8, 8), 4, 4),
        Layer("strided and dilated", 8, 4, 6, (9, 9), 3, 2, 2, 2),
        Layer("depthwise", 8, 4, 4, (8, 8), 3, 2, 1, groups=4),
        Layer("from noise", 8, 4, 6, (1, 1), 4, transposed=True),
    ],
    ids=lambda layer: layer.name,
)
def test_no_rule_adds_a_collective(layer, platform):
    with jax.set_mesh(jax.make_mesh((4,), ("d",), (AxisType.Auto,))), without_llvm_passes():
        arrays = jax.device_put(normal(0, *layer.shapes()), [P("d"), P(), P("d")])
        with use(Choice(as_platform=platform)):
            ours = jax.jit(with_gradients(layer.in_handgrad)).lower(*arrays).compile()
        stock = jax.jit(with_gradients(layer.in_lax)).lower(*arrays).compile()
        assert collectives(ours) <= collectives(stock)
        assert_close(ours(*arrays), stock(*arrays))
