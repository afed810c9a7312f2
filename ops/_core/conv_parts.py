"""A convolution under JAX's transforms: on several devices, in a checkpoint and in a `vmap`."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec

from .cases import Layer
from .conv_calls import ConvCall
from .conv_faults import on_lax
from .conv_problem import Map, Problem, Solver
from .halo import on_parts
from .layout import Layout
from .platform import Site
from .sharding import (
    auto_sharded,
    is_whole,
    mesh_of,
    on_each_device,
    spec_of,
    split_by_vmaps,
    splits_only_the_batch,
    vary_together,
)
from .stand_in import Question, standing_in
from .window import Pairs


def on_devices(compute: Callable[..., Array], call: ConvCall, x: Array, *others: Array) -> Array:
    """`compute(call, x, *others)`. Where the types show each device's part, it gets a problem of its own."""
    if call.cuts:
        return on_parts(functools.partial(_with_halos, compute, call), call.cuts, call.layout, x, *others)
    mapped = split_by_vmaps(x, *others)
    call = call._replace(problem=call.problem._replace(split_by_vmaps=mapped))
    whole, batch = functools.partial(compute, call), spec_of(x)[0] if call.layout.batched else None
    is_weight_grad = call.problem.map is Map.WEIGHT_GRAD
    if is_whole(x, *others):  # but a `vmap` around it may be split, which `as_one` must see
        return whole(x, *others)
    # Inside a split `vmap`, JAX cannot differentiate a `shard_map` over the other axes.
    if not mapped and (specs := _specs_by_group(call, x, *others)):
        groups = call.problem.groups // _device_count(x, spec_of(x)[call.layout.channel_axis(x.ndim)])
        part = call._replace(problem=call.problem._replace(groups=groups))
        return on_each_device(functools.partial(compute, part), specs, specs[0], x, *others)
    if mapped or not splits_only_the_batch(batch, x, *others):
        return auto_sharded(whole, PartitionSpec(None if is_weight_grad else batch), x, *others)
    if not is_weight_grad:
        return on_parts(whole, (), call.layout, x, *others)
    specs = [PartitionSpec(batch)] * 2
    return on_each_device(lambda *arrays: lax.psum(whole(*arrays), batch), specs, PartitionSpec(), x, *others)


def _specs_by_group(call: ConvCall, x: Array, weight: Array, *bias: Array) -> list[PartitionSpec]:
    """How to split the arrays, if only x's channels are split, and into whole groups."""
    spec, axes = spec_of(x), call.problem.kernel_axes
    names = spec[call.layout.channel_axis(x.ndim)]
    if call.problem.map is Map.WEIGHT_GRAD or not names or sum(map(bool, spec)) > 1:
        return []
    assert axes
    of_weight = PartitionSpec(*(names if axis == axes[-1] else None for axis in range(weight.ndim)))
    has_whole_groups = call.problem.groups % _device_count(x, names) == 0
    return [PartitionSpec(*spec), of_weight, *[PartitionSpec(names)] * len(bias)] * has_whole_groups


def _device_count(array: Array, names: Any) -> int:
    return math.prod(mesh_of(array).shape[name] for name in jax.tree.leaves(names))


def _with_halos(compute: Callable[..., Array], call: ConvCall, x: Array, *others: Array) -> Array:
    part, halos = _part_of(call)
    x = call.layout.to_canonical(x.astype(call.dtype))
    for cut, halo in zip(call.cuts, halos):
        x = cut.extend(x, halo, call.pad_mode)
    return call.layout.from_canonical(compute(part, x, *others))


def _part_of(call: ConvCall) -> tuple[ConvCall, Pairs]:
    """A part of a split image is a smaller problem. This gives it, and the halo that x needs at each cut."""
    problem, halos = call.problem, []
    pairs, sizes, outputs = list(call.padding), list(problem.input_size), list(problem.output_size)
    for cut in call.cuts:
        stride, span, low = problem.stride[cut.axis], problem.spans[cut.axis], problem.low[cut.axis]
        cells, results = cut.part_sizes(sizes[cut.axis], outputs[cut.axis], stride)
        if call.problem.map is Map.FORWARD:  # the cells that this part's windows read
            before, after = low, max(span - stride - low, 0)
            cells, low = cells + before + after, 0
        elif call.pad_mode:
            raise ValueError("conv_transpose with split_over needs padding_mode='zeros'")
        else:  # the windows that reach this part's cells
            before, after = max((span - 1 - low) // stride, 0), -(-low // stride)
            results, low = results + before + after, low + before * stride
        sizes[cut.axis], outputs[cut.axis], pairs[cut.axis] = cells, results, (low, 0)
        halos.append((before, after))
    lows = tuple(low for low, _ in pairs)
    problem = problem._replace(input_size=tuple(sizes), output_size=tuple(outputs), low=lows)
    return call._replace(problem=problem, padding=tuple(pairs), layout=Layout(True, True)), tuple(halos)


def seen_as_lax(solve: Solver, compute: Solver, problem: Problem, lhs: Array, rhs: Array) -> Array:
    """`compute(problem, lhs, rhs)`, which a checkpoint's policy takes for the convolution in `solve`."""
    layer = Layer(problem, tuple(jax.ShapeDtypeStruct(a.shape, a.dtype) for a in (lhs, rhs)), Site("gpu", 1))
    return standing_in(compute(problem, lhs, rhs), (solve, layer), _lax_convolution)


def _lax_convolution(call: tuple[Solver, Layer]) -> Question:
    equations = jax.make_jaxpr(functools.partial(on_lax, *call))(*call[1].types).eqns
    (found,) = (equation for equation in equations if equation.primitive is lax.conv_general_dilated_p)
    return Question(found.primitive, tuple(each.aval for each in found.invars), tuple(found.params.items()))


class _Slot(NamedTuple):
    """Where an array takes in a mapped axis: along `axis`, at the front of each of its `blocks`."""

    axis: int
    blocks: int = 1

    def merge(self, mapped: Array) -> Array:
        size, *shape = mapped.shape
        axis = self.axis % len(shape)
        before, length, after = shape[:axis], shape[axis], shape[axis + 1 :]
        split = mapped.reshape(size, *before, self.blocks, length // self.blocks, *after)
        return jnp.moveaxis(split, 0, axis + 1).reshape(*before, size * length, *after)

    def split(self, merged: Array, size: int) -> Array:
        axis = self.axis % merged.ndim
        before, length, after = merged.shape[:axis], merged.shape[axis] // size, merged.shape[axis + 1 :]
        split = merged.reshape(*before, self.blocks, size, length // self.blocks, *after)
        return jnp.moveaxis(split, axis + 1, 0).reshape(size, *before, length, *after)


def as_one(
    solve: Solver, problem: Problem, operands: Sequence[Array], axes: Sequence[int | None]
) -> list[Array]:
    """The rule for `vmap`: many convolutions are one larger one. What grows depends on what they share."""
    size = next(operand.shape[axis] for operand, axis in zip(operands, axes) if axis is not None)
    if size == 0:
        shapes = [[n for i, n in enumerate(a.shape) if i != axis] for a, axis in zip(operands, axes)]
        return [jnp.zeros_like(operands[0], shape=(0, *problem.result_shape(*shapes)))]

    if names := next(spec_of(a)[axis] for a, axis in zip(operands, axes) if axis is not None):
        is_the_only_split = problem.split_by_vmaps == set(jax.tree.leaves(names))
        if not is_the_only_split or mesh_of(*operands).manual_axes:
            merged = functools.partial(as_one, solve, problem, axes=axes)
            return auto_sharded(merged, [PartitionSpec(names)], operands)
        # Each device merges its own. Left to the compiler, the larger convolution would stay on `lax`.
        specs = [PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, names) for axis in axes]
        return on_each_device(
            lambda *own: as_one(solve, problem, vary_together(*own), axes),
            specs,
            PartitionSpec(names),
            *operands,
        )

    arrange, groups = problem.map.arrange, problem.groups
    examples, all_channels, each_group = _Slot(0), _Slot(-1), _Slot(-1, groups)
    match next((name for name, axis in zip(arrange(x="x", w="w", y="y"), axes) if axis is None), None):
        case "w":  # more examples
            slots = arrange(x=examples, w=None, y=examples)
        case "x":  # more output channels
            slots = arrange(x=None, w=each_group, y=each_group)
        case "y":  # more input channels
            slots = arrange(x=each_group, w=_Slot(-2), y=None)
        case _:  # nothing is shared: more groups
            slots, problem = (all_channels,) * 3, problem._replace(groups=groups * size)

    if slots[0] is not examples:  # the weight grows, so it is no longer as the caller stores it
        problem = problem._replace(kernel_axes=None)
    lhs, rhs = (
        operand if axis is None else slot.merge(jnp.moveaxis(operand, axis, 0))
        for operand, axis, slot in zip(operands, axes, slots)
    )
    return [slots[2].split(solve(problem, lhs, rhs), size)]
