"""Sync batch norm against batch norm of the pooled batch, under each kind of map."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractMesh, Mesh
from jax.sharding import PartitionSpec as P

import reference
from handgrad import ops
from support import assert_close, derivatives, lowered, normal, plain_batch_norm

pytestmark = pytest.mark.usefixtures("x64")
MAPS = ["pmap", "vmap", "shard_map", "unchecked shard_map"]
MASK = np.array([[1, 1, 1], [1, 0, 0], [0, 0, 0], [0, 1, 1]], bool)  # full, uneven and empty devices
sync = functools.partial(ops.sync_batch_norm, axis_name="d", training=True, layout="channels_last")


def mapped(kind, function):
    """Maps `function(x, mask, scale, bias)` over the leading axis of x and mask, and stacks its results."""
    if kind in ("pmap", "vmap"):
        return getattr(jax, kind)(function, axis_name="d", in_axes=(0, 0, None, None))

    def block(x, mask, *shared):
        return jax.tree.map(lambda leaf: leaf[None], function(x[0], mask[0], *shared))

    specs = {"in_specs": (P("d"), P("d"), P(), P()), "out_specs": P("d")}
    return jax.jit(
        jax.shard_map(block, mesh=Mesh(jax.devices(), "d"), check_vma=kind == "shard_map", **specs)
    )


@pytest.mark.parametrize("kind", MAPS)
@pytest.mark.parametrize("modes", ["", "r", "f", "rr", "rfr"])
def test_derivatives_outside_the_map(kind, modes):
    arguments = normal(0, (4, 3, 2, 2), 2, 2)
    function = mapped(kind, lambda x, mask, scale, bias: sync(x, scale, bias, mask=mask)[0])
    found = derivatives(lambda x, *shared: function(x, MASK, *shared), modes)(*arguments)
    plain = functools.partial(plain_batch_norm, mask=MASK[..., None, None])
    assert_close(found, derivatives(plain, modes)(*arguments))


@pytest.mark.parametrize("kind", MAPS)
def test_gradients_inside_the_map(kind):
    x, dy, scale, bias = normal(0, (4, 3, 2), (4, 3, 2), 2, 2)

    def step(pair, mask, scale, bias):
        def loss(x, scale, bias):
            return (sync(x, scale, bias, mask=mask)[0] * pair[1]).sum()

        dx, *shared = jax.grad(loss, (0, 1, 2))(pair[0], scale, bias)
        # With check_vma, JAX itself sums the gradients of replicated parameters.
        return dx, shared if kind == "shard_map" else jax.lax.psum(shared, "d")

    dx, (dscale, dbias) = mapped(kind, step)(np.stack([x, dy], 1), MASK, scale, bias)
    _, _, expected = reference.batch_norm(
        x.reshape(12, 2), scale, bias, dy.reshape(12, 2), MASK.reshape(12, 1)
    )
    assert_close((dx.reshape(12, 2), dscale[3], dbias[2]), expected)


@pytest.mark.parametrize("kind", MAPS)
def test_groups_pool_on_their_own(kind):
    groups = [[3, 0], [1, 2]]
    arguments = normal(0, (4, 3, 2, 2), 2, 2)
    function = mapped(kind, lambda x, mask, *shared: sync(x, *shared, mask=mask, axis_index_groups=groups)[0])

    def plain(x, *shared):
        masks = [np.isin(np.arange(4), group)[:, None] & MASK for group in groups]
        return sum(plain_batch_norm(x, *shared, mask[..., None, None]) for mask in masks)

    found = derivatives(lambda x, *shared: function(x, MASK, *shared), "rr")(*arguments)
    assert_close(found, derivatives(plain, "rr")(*arguments))
    arguments[0][0] = np.nan
    assert np.isfinite(np.asarray(function(arguments[0], MASK, *arguments[1:]))[1:3]).all()


def test_statistics_are_replicated_over_a_tuple_of_axes():
    (x,) = normal(0, (8, 2))
    mesh, batch = Mesh(np.reshape(jax.devices(), (2, 2)), ("a", "b")), P(("a", "b"))
    function = functools.partial(sync, stats=ops.BatchNormStats.init(2), axis_name=("a", "b"), unbiased=True)
    found = jax.jit(jax.shard_map(lambda x: function(x), mesh=mesh, in_specs=batch, out_specs=(batch, P())))(
        x
    )
    assert_close(found, (plain_batch_norm(x, 1, 0), 0.1 * x.mean(0), 0.9 + 0.1 * x.var(0, ddof=1)))


@pytest.mark.parametrize(("devices", "groups"), [(4, None), (80, None), (80, [range(40), range(40, 80)])])
def test_large_means_stay_exact_on_small_and_large_axes(devices, groups):
    x, dy = normal(0, (devices, 3, 2), (devices, 3, 2), dtype="float32")
    x, mask = x + 1e4, np.resize(MASK, (devices, 3))
    function = jax.vmap(lambda x, mask: sync(x, mask=mask, axis_index_groups=groups)[0], axis_name="d")
    y, pullback = jax.vjp(lambda x: function(x, mask), x)
    first = len(groups[0]) if groups else devices
    x, dy, y, dx, mask = (array[:first].reshape(3 * first, -1) for array in (x, dy, y, pullback(dy)[0], mask))
    expected, _, gradients = reference.batch_norm(x, np.ones(2), np.zeros(2), dy, mask)
    assert_close((y, dx), (expected, gradients[0]), 1e-5)


@pytest.mark.parametrize("devices", [3, 80])
def test_any_constant_gives_zero(devices):
    x = np.broadcast_to(np.array([0.1, -7e10, 3e27, np.finfo("float32").max], "float32"), (devices, 3, 4))
    y = jax.vmap(lambda x, mask: sync(x, mask=mask)[0], axis_name="d")(x, np.resize(MASK, (devices, 3)))
    assert_close(y, np.zeros(x.shape), 0)


def test_pooling_over_a_vmap_inside_a_shard_map_needs_it_unchecked():
    (x,) = normal(0, (8, 3, 2))
    inner = jax.vmap(lambda x: jnp.sin(sync(x, axis_name=("v", "d"))[0]), axis_name="v")
    ours = functools.partial(
        jax.shard_map, inner, mesh=Mesh(jax.devices(), "d"), in_specs=P("d"), out_specs=P("d")
    )
    with pytest.raises(ValueError, match="check_vma=False"):
        jax.jit(ours())(x)
    expected = derivatives(lambda x: jnp.sin(plain_batch_norm(x, 1, 0)), "r")(x)
    assert_close(derivatives(ours(check_vma=False), "r")(x), expected)


@pytest.mark.parametrize("kind", ["pmap", "shard_map"])
def test_each_platform_pools_uneven_devices_with_a_large_mean(kind, platform):
    x, *vectors = normal(0, (4, 3, 6, 2), 2, 2)
    function = mapped(kind, lambda x, mask, scale, bias: jnp.sin(sync(x, scale, bias, mask=mask)[0]))
    found = derivatives(lambda x, *shared: function(x + 1e4, MASK, *shared), "rr")(x, *vectors)
    plain = derivatives(lambda *a: jnp.sin(plain_batch_norm(*a, mask=MASK[..., None, None])), "rr")
    assert_close(found, plain(x, *vectors), 1e-9)


def reduced_numbers(devices, channels, training=True):
    """The size of each all-reduce in a step's forward and backward pass."""

    def step(x):
        stats = ops.BatchNormStats.init(channels)
        return jax.value_and_grad(lambda x: jnp.sin(sync(x, stats=stats, training=training)[0]).sum())(x)[1]

    mesh = AbstractMesh((devices,), ("d",), (jax.sharding.AxisType.Auto,))
    function = jax.shard_map(step, mesh=mesh, in_specs=P("d"), out_specs=P("d"))
    text = lowered(function, jax.ShapeDtypeStruct((2 * devices, channels), "float32"), platform="tpu")
    assert "all_gather" not in text
    shapes = re.findall(r"all_reduce.*?\}\) : \(tensor<([\dx]+)x", text, re.DOTALL)
    return sorted(np.prod([int(n) for n in shape.split("x")]) for shape in shapes)


def test_what_is_communicated():
    assert reduced_numbers(8, 5) == [2 * 5, 8 * 4 * 5]
    assert reduced_numbers(256, 5) == reduced_numbers(4096, 5) == [5, 5, 2 * 5, 2 * 5]
    assert reduced_numbers(8, 5, training=False) == []
