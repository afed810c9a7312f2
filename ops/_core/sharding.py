"""Keeps the operators' bodies unaware of the sharding that JAX records in an array's type."""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array, lax
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec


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


def on_each_device(function: Callable[..., Any], in_specs: list[Any], out_specs: Any, *arguments: Any) -> Any:
    """Calls `function` on each device's own part of `arguments`, after it has laid them out so."""
    mesh, specs = mesh_of(*jax.tree.leaves(arguments)), tuple(in_specs)
    named = set(jax.tree.leaves([tuple(spec) for spec in jax.tree.leaves(specs)]))
    # No names means every axis that `vmap` has not taken. An Auto axis may split what the types do not show.
    names = set() if named.union(mesh.explicit_axes) == set(mesh.axis_names) else named

    def laid_out(array: Array, spec: PartitionSpec) -> Array:
        parts = (None if part in mesh.auto_axes else part for part in spec)
        return jax.sharding.reshard(array, NamedSharding(mesh, PartitionSpec(*parts)))

    with jax.sharding.use_abstract_mesh(mesh):
        arguments = jax.tree.map(laid_out, arguments, specs) if mesh.explicit_axes else arguments
        return jax.shard_map(function, in_specs=specs, out_specs=out_specs, axis_names=names)(*arguments)


def mesh_of(*arrays: Array) -> Any:
    """The mesh that the arrays lie on, or else the one that is set. It may have no axes."""
    meshes = (jax.typeof(array).sharding.mesh for array in arrays)
    return next((mesh for mesh in meshes if mesh.axis_names), jax.sharding.get_abstract_mesh())


def split_by_vmaps(*arrays: Array) -> frozenset[Any]:
    """The Explicit axes that the `vmap`s around a call have taken: those that a `shard_map` leaves."""
    mesh, left = mesh_of(*arrays), set()

    def look() -> None:
        left.update(jax.sharding.get_abstract_mesh().explicit_axes)

    if mesh.explicit_axes:  # with a spare axis, since a `shard_map` must take one
        axes = (*mesh.axis_sizes, 1), (*mesh.axis_names, "handgrad"), (*mesh.axis_types, AxisType.Explicit)
        with jax.sharding.use_abstract_mesh(AbstractMesh(*axes)):
            jax.eval_shape(jax.shard_map(look, in_specs=(), out_specs=None))
    return frozenset(left)


def splits_only_the_batch(batch: Any, x: Array, *others: Array) -> bool:
    """Whether the Explicit axes `batch` split x's first axis, and no other work is shared out."""
    specs = [jax.typeof(array).sharding.spec for array in (x, *others)]
    is_plain = not any(map(_marks_a_reduction, (x, *others))) and not any(spec_of(x)[1:])
    return bool(batch) and is_plain and all(part in (None, batch) for spec in specs for part in spec)


def is_whole(*arrays: Array) -> bool:
    """Whether their types show no split."""
    return not any(any(spec_of(array)) or _marks_a_reduction(array) for array in arrays)


def _marks_a_reduction(array: Array) -> bool:
    spec = jax.typeof(array).sharding.spec
    return bool(spec.reduced or spec.unreduced)
