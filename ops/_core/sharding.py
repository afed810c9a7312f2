"""Keeps the operators' bodies unaware of the sharding that JAX records in an array's type."""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec


def vary_together(*arrays: Array) -> tuple[Array, ...]:
    """Under `shard_map`'s `check_vma`, makes each array vary over every axis that any of them does."""
    axes = [jax.typeof(array).manual_axis_type.varying for array in arrays]
    union = frozenset().union(*axes)
    return tuple(
        array if own == union else lax.pcast(array, tuple(sorted(union - own)), to="varying")
        for array, own in zip(arrays, axes)
    )


def spec_of(array: Array) -> tuple[Any, ...]:
    """Per axis, the Explicit mesh axes that split it."""
    spec = tuple(jax.typeof(array).sharding.spec)
    return spec + (None,) * (array.ndim - len(spec))


def auto_sharded(function: Callable[..., Any], out_specs: Any, *arguments: Any) -> Any:
    """Calls `function` with any Explicit mesh axes left to the compiler; `out_specs` types its results."""
    meshes = [jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(arguments)]
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    if mesh is None:
        return function(*arguments)
    shardings = jax.tree.map(
        lambda spec: NamedSharding(mesh, spec),
        out_specs,
        is_leaf=lambda spec: isinstance(spec, PartitionSpec),
    )
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=shardings)(*arguments)
