"""Sharded `jit`, and images that are split along their spatial axes."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from handgrad import ops
from support import assert_close, normal, value_and_grads

pytestmark = pytest.mark.usefixtures("x64")


def explicit_mesh(**sizes):
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), (AxisType.Explicit,) * len(sizes))


def step(function):
    return jax.jit(jax.value_and_grad(lambda x, w: jnp.sin(function(x, w)).sum(), (0, 1)))


def test_an_explicit_batch_keeps_the_tuned_methods():
    def network(x, w):
        return ops.conv_weight_grad(x, ops.conv(x, w, groups=4), 3, groups=4)

    x, w = normal(0, (4, 4, 5), (4, 1, 3))
    expected = step(network)(x, w)
    with jax.set_mesh(explicit_mesh(data=2, other=2)):
        x = jax.device_put(x, P("data"))
        program = step(network).lower(x, w)
        assert "stablehlo.convolution" not in program.as_text()
        assert_close(program.compile()(x, w), expected)


def test_vmap_over_one_explicit_axis_of_a_batch_on_another():
    x, w = normal(0, (2, 2, 2, 5), (2, 2, 3))
    expected = ops.conv(x.reshape(4, 2, 5), w).reshape(2, 2, 2, 3)
    with jax.set_mesh(explicit_mesh(a=2, b=2)):
        assert_close(jax.jit(jax.vmap(ops.conv, (0, None)))(jax.device_put(x, P("a", "b")), w), expected)


LAYERS = {
    "strided": lambda x, w, **o: ops.conv(
        x, w, w[0, :, 0], stride=2, padding="same", padding_mode="reflect", **o
    ),
    "dilated": lambda x, w, **o: ops.conv(x, w, dilation=2, padding=[(3, 1)], padding_mode="circular", **o),
    "transposed": lambda x, w, **o: ops.conv_transpose(x, w, stride=2, dilation=2, padding="same", **o),
    "max": lambda x, w, **o: (
        ops.max_pool(x.round(), 3, stride=2, ceil_mode=True, **o)
        + ops.max_pool(-(x**2), 2, dilation=2, stride=2, padding=1, **o)
    ),
    "average": lambda x, w, **o: ops.avg_pool(x, 4, stride=1, padding="same", count_include_pad=False, **o),
}


@pytest.mark.parametrize("name", LAYERS)
def test_parts_on_a_mapped_axis_give_the_whole(name):
    def in_parts(x, w):
        y = jax.vmap(lambda x: LAYERS[name](x, w, split_over="d"), 2, 2, "d")(x.reshape(1, 2, 3, 4))
        return y.reshape(1, 2, -1)

    arrays = normal(0, (1, 2, 12), (2, 2, 3))
    (dy,) = normal(1, jax.eval_shape(LAYERS[name], *arrays).shape)
    assert_close(value_and_grads(in_parts, arrays, dy), value_and_grads(LAYERS[name], arrays, dy))


def network(x, w, split_over=None):
    options = {"split_over": split_over, "layout": "NHWC"}
    x = ops.group_norm(ops.conv(x, w, padding=1, **options), 2, layout="NHWC")
    x = ops.batch_norm(ops.max_pool(x, 2, padding=[(1, 0)], **options), training=True, layout="NHWC")[0]
    return ops.adaptive_avg_pool(x**3, 1, **options)


def test_a_mesh_exchanges_only_halos_and_statistics():
    x, w = normal(0, (1, 64, 64, 2), (2, 2, 3, 3))
    whole = step(network).lower(x, w).compile()
    with jax.set_mesh(explicit_mesh(rows=2, columns=2)):
        parts = jax.device_put(x, P(None, "rows", "columns"))
        split = step(functools.partial(network, split_over=("rows", "columns"))).lower(parts, w).compile()
    assert_close(split(parts, w), whole(x, w))
    sent = re.findall(r"= (.*?) (all-\w+|all-to-all|collective-permute)\(", split.as_text())
    assert {kind for _, kind in sent} == {"all-reduce", "collective-permute"}
    sizes = re.findall(r"\[([\d,]+)\]", " ".join(types for types, _ in sent))
    assert (
        max(np.prod([int(n) for n in size.split(",")]) for size in sizes) <= 2 * 34
    )  # one row with its halo
    assert split.memory_analysis().temp_size_in_bytes < 0.4 * whole.memory_analysis().temp_size_in_bytes


def test_an_auto_mesh_splits_on_request_and_an_explicit_one_only_then():
    x, w = normal(0, (2, 2, 8), (2, 2, 3))
    expected = ops.conv(x, w, padding=1)
    for kind, split_over in [(AxisType.Auto, "d"), (AxisType.Explicit, None)]:
        parts = jax.device_put(x, jax.NamedSharding(jax.make_mesh((4,), ("d",), (kind,)), P(None, None, "d")))
        found = ops.conv(parts, w, padding=1, split_over=split_over)
        assert found.addressable_shards[0].data.shape == (2, 2, 2 if split_over else 8)
        assert_close(found, expected)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda x, w: ops.conv(x[..., 1:], w, padding=1, split_over="d"), "'d' .* 7 cells must divide by 4"),
        (lambda x, w: ops.max_pool(x, 4, split_over="d"), "at stride 4 its 8 cells must divide by 16"),
        (lambda x, w: ops.conv(x, w, split_over="d"), "pair with 8 windows, got 6"),
        (lambda x, w: ops.conv(x, w, dilation=3, padding=3, split_over="d"), "too few for a halo of 3"),
        (lambda x, w: ops.adaptive_avg_pool(x, 3, split_over="d"), "output_size 3 does not divide"),
        (lambda x, w: ops.causal_conv(x, w[:, :1], dilation=2, split_over="d"), "2 tokens, .* a halo of 4"),
        (lambda x, w: ops.conv(x, w, split_over="rows"), "'rows' is neither an axis of x's mesh"),
        (lambda x, w: ops.conv(x, w, split_over=("d", None)), "per spatial axis .1 here"),
        (
            lambda x, w: ops.conv_transpose(x, w, padding=1, padding_mode="reflect", split_over="d"),
            "needs padding_mode='zeros'",
        ),
    ],
)
def test_refusals(call, words):
    with jax.set_mesh(explicit_mesh(d=4)), pytest.raises(ValueError, match=words):
        jax.eval_shape(call, np.ones((1, 2, 8)), np.ones((2, 2, 3)))


def test_a_masked_batch_norm_on_a_split_batch_of_split_images():
    def norm(x, mask):
        return ops.batch_norm(x, stats=ops.BatchNormStats.init(3), training=True, mask=mask)

    (x,), mask = normal(0, (2, 3, 4)), np.arange(4) < np.array([[4], [1]])
    expected = jax.jit(norm)(x, mask)
    with jax.set_mesh(explicit_mesh(data=2, cells=2)):
        assert_close(jax.jit(norm)(jax.device_put(x, P("data", None, "cells")), mask), expected)


@pytest.mark.parametrize(
    "split_over", [(None, None, "b"), (None, "a", None), ("a", None, "b"), (None, "a", "b")]
)
def test_a_global_maximums_tie_goes_to_the_whole_images_first_cell(split_over):
    x = np.random.default_rng(0).choice([0, 1, np.nan], (8, 4, 4, 4, 4), p=[0.9, 0.09, 0.01])

    def step(x, **options):
        return value_and_grads(functools.partial(ops.adaptive_max_pool, output_size=1, **options), [x], ones)

    ones = np.ones((8, 4, 1, 1, 1))
    expected = step(x)
    with jax.set_mesh(explicit_mesh(a=2, b=2)):
        found = step(jax.device_put(x, P(None, None, *split_over)), split_over=split_over)
    jax.tree.map(np.testing.assert_array_equal, found, expected)
