"""The convolution operators: each checks its call, and hands a `Problem` to the primitive."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from .._core import checks
from .._core.checks import Ints, IntsLike
from .._core.halo import Cut, SplitLike, on_parts, parse_cuts
from .._core.layout import Layout, kernel_axes, spatial_letters, weight_rank
from .._core.sharding import auto_sharded, on_each_device, spec_of, splits_only_the_batch
from .._core.window import PaddingLike
from . import symbolic
from .geometry import Map, Problem
from .options import ConvWindow, parse_dtype
from .primitive import convolve
from .split import part_of


def conv(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: IntsLike = 1,
    padding: PaddingLike = 0,
    dilation: IntsLike = 1,
    groups: int = 1,
    padding_mode: str = "zeros",
    layout: str = "channels_first",
    kernel_layout: str | None = None,
    dtype: DTypeLike | None = None,
    precision: lax.PrecisionLike = None,
    split_over: SplitLike = None,
) -> Array:
    """Convolves over 1, 2 or 3 spatial axes (a cross-correlation, as in every deep-learning library).

    Args:
        x: `(N, Cin, *size)`, or `(N, *size, Cin)` with channels last. `N` may be absent.
        weight: `(Cout, Cin / groups, *kernel)`, whatever `layout` is.
        bias: `(Cout,)`.
        stride: An int, or one per spatial axis.
        padding: An int, one int or `(low, high)` pair per axis, "valid", "same", "same_lower" or "causal".
        dilation: The distance between taps: an int, or one per spatial axis.
        groups: How many independent blocks the channels form; `Cin` for a depthwise convolution.
        padding_mode: "zeros", "reflect", "replicate" or "circular".
        layout: "channels_first", "channels_last", or spelled out, such as "NHWC".
        kernel_layout: Another order of the weight's axes, such as "HWIO".
        dtype: The type computed in and returned. By default, the inputs' promoted type.
        precision: As in `jax.lax`. By default, `jax.default_matmul_precision`.
        split_over: The mesh axis or mapped axis that splits the first spatial axis, or one or `None` per
            spatial axis. Its devices then exchange only halos, and the result is split in the same way.

    Returns:
        `Cout` channels in `x`'s layout, of size
        `(size + low + high - dilation*(kernel-1) - 1) // stride + 1`.

    Example:
        >>> x, weight = jnp.ones((8, 3, 32, 32)), jnp.ones((16, 3, 3, 3))
        >>> ops.conv(x, weight, stride=2, padding="same").shape
        (8, 16, 16, 16)
    """
    x, weight = checks.as_array("x", x), checks.as_array("weight", weight)
    axes = kernel_axes(kernel_layout, weight_rank(weight.shape), transposed=False)
    window = ConvWindow.from_options(
        _kernel_size(weight, axes), stride, dilation, padding, padding_mode, groups
    )
    order = _parse_layout(layout, x, window, f"weight of shape {weight.shape}")
    biases = _check_channels(x, weight, bias, order, axes, window.groups, transposed=False)
    cuts, size = parse_cuts(split_over, x, order)
    problem = window.problem(Map.FORWARD, size, window.output_size(size, "weight's kernel"), precision)
    call = _Call(problem, window, size, order, axes, parse_dtype(dtype, x, weight, *biases), cuts)
    return _run(call, x, weight, *biases)


def conv_transpose(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: IntsLike = 1,
    padding: PaddingLike = 0,
    output_padding: IntsLike = 0,
    output_size: IntsLike | None = None,
    dilation: IntsLike = 1,
    groups: int = 1,
    padding_mode: str = "zeros",
    layout: str = "channels_first",
    kernel_layout: str | None = None,
    dtype: DTypeLike | None = None,
    precision: lax.PrecisionLike = None,
    split_over: SplitLike = None,
) -> Array:
    """The adjoint of `conv` with the same options, which is also `conv`'s input gradient.

    Args:
        x: `(N, Cin, *size)`, or `(N, *size, Cin)` with channels last. `N` may be absent.
        weight: `(Cin, Cout / groups, *kernel)`, as in PyTorch, Paddle and ONNX.
        bias: `(Cout,)`.
        padding: As for `conv` (but for "causal"), so here it crops. "same" gives `size * stride`.
        output_padding: Cells to add at each axis's end, fewer than `max(stride, dilation)`.
        output_size: The result's spatial size, in place of `output_padding`.
        kernel_layout: Another order of the weight's axes, where I is `Cin` and O is `Cout / groups`.
        stride, dilation, groups, padding_mode, layout, dtype, precision, split_over: As for `conv`.

    Returns:
        `Cout` channels in `x`'s layout, of size
        `(size-1)*stride - low - high + dilation*(kernel-1) + 1 + output_padding`.

    Example:
        >>> x, weight = jnp.array([[1.0, 2.0]]), jnp.array([[[1.0, 10.0, 100.0]]])
        >>> ops.conv_transpose(x, weight, stride=2).tolist()
        [[1.0, 10.0, 102.0, 20.0, 200.0]]
    """
    x, weight = checks.as_array("x", x), checks.as_array("weight", weight)
    axes = kernel_axes(kernel_layout, weight_rank(weight.shape), transposed=True)
    window = ConvWindow.from_options(
        _kernel_size(weight, axes), stride, dilation, padding, padding_mode, groups
    )
    order = _parse_layout(layout, x, window, f"weight of shape {weight.shape}")
    biases = _check_channels(x, weight, bias, order, axes, window.groups, transposed=True)
    cuts, given = parse_cuts(split_over, x, order)
    size = window.transposed_size(given, output_padding, output_size)
    problem = window.problem(Map.INPUT_GRAD, size, given, precision)
    call = _Call(problem, window, size, order, axes, parse_dtype(dtype, x, weight, *biases), cuts)
    return _run(call, x, weight, *biases)


def conv_weight_grad(
    x: ArrayLike,
    dy: ArrayLike,
    kernel_size: IntsLike,
    *,
    stride: IntsLike = 1,
    padding: PaddingLike = 0,
    dilation: IntsLike = 1,
    groups: int = 1,
    padding_mode: str = "zeros",
    layout: str = "channels_first",
    kernel_layout: str | None = None,
    dtype: DTypeLike | None = None,
    precision: lax.PrecisionLike = None,
) -> Array:
    """The gradient of `conv` in its weight.

    Args:
        x: `conv`'s input.
        dy: The cotangent of `conv`'s output, with that output's shape.
        kernel_size: An int, or one per spatial axis. With a bare int and no spelled-out `layout` or
            `kernel_layout`, `x` is taken to have a batch axis.
        stride, padding, dilation, groups, padding_mode, layout, kernel_layout, dtype, precision: `conv`'s.

    Returns:
        `(Cout, Cin / groups, *kernel_size)`, or those axes in the order of `kernel_layout`.

    Example:
        >>> x, dy = jnp.ones((8, 3, 32, 32)), jnp.ones((8, 16, 30, 30))
        >>> ops.conv_weight_grad(x, dy, 3).shape
        (16, 3, 3, 3)
    """
    x, dy = checks.as_array("x", x), checks.as_array("dy", dy)
    rank = _infer_rank(x, kernel_size, layout, kernel_layout)
    axes = kernel_axes(kernel_layout, rank, transposed=False)
    kernel = checks.per_axis("kernel_size", kernel_size, rank, 1)
    window = ConvWindow.from_options(kernel, stride, dilation, padding, padding_mode, groups)
    order = _parse_layout(layout, x, window, f"kernel_size {kernel}")
    size = order.spatial_size(x.shape)
    problem = window.problem(Map.WEIGHT_GRAD, size, window.output_size(size, "weight's kernel"), precision)
    _check_cotangent(x, dy, order, problem.geometry.output_size, window.groups)
    return _run(_Call(problem, window, size, order, axes, parse_dtype(dtype, x, dy)), x, dy)


class _Call(NamedTuple):
    problem: Problem
    window: ConvWindow
    unpadded_size: Ints
    layout: Layout
    kernel_axes: Ints
    dtype: np.dtype
    cuts: tuple[Cut, ...] = ()


@functools.partial(jax.jit, static_argnums=0)
def _run(call: _Call, x: Array, *others: Array) -> Array:
    # Where the types show each device's part, it gets a problem of its own, and so the CPU's tuned methods.
    batch, is_weight_grad = (
        spec_of(x)[0] if call.layout.batched else None,
        call.problem.map is Map.WEIGHT_GRAD,
    )
    if call.cuts:
        return on_parts(functools.partial(_compute_part, call), call.cuts, call.layout, x, *others)
    if not splits_only_the_batch(batch, x, *others):
        spec = PartitionSpec(None if is_weight_grad else batch)
        return auto_sharded(functools.partial(_compute, call), spec, x, *others)
    if not is_weight_grad:
        return on_parts(functools.partial(_compute, call), (), call.layout, x, *others)
    specs = [PartitionSpec(batch)] * 2
    return on_each_device(lambda *a: lax.psum(_compute(call, *a), batch), specs, PartitionSpec(), x, *others)


def _compute_part(call: _Call, x: Array, *others: Array) -> Array:
    problem, window, size, halos = part_of(call.problem, call.window, call.unpadded_size, call.cuts)
    x = call.layout.to_canonical(x.astype(call.dtype))
    for cut, halo in zip(call.cuts, halos):
        x = cut.extend(x, halo, window.pad_mode)
    part = call._replace(problem=problem, window=window, unpadded_size=size, layout=Layout(True, True))
    return call.layout.from_canonical(_compute(part, x, *others))


def _compute(call: _Call, x: Array, other: Array, bias: Array | None = None) -> Array:
    def pad(image: Array) -> Array:
        pairs, mode = call.window.pairs(call.unpadded_size), call.window.pad_mode
        if mode and not checks.are_known(*call.unpadded_size):
            return symbolic.pad(image, pairs, mode)
        return jnp.pad(image, ((0, 0), *pairs, (0, 0)), mode) if mode else image

    x, other = call.layout.to_canonical(x.astype(call.dtype)), other.astype(call.dtype)
    problem = call.problem._replace(kernel_axes=call.kernel_axes)
    if call.problem.map is Map.WEIGHT_GRAD:
        dw = convolve(problem, pad(x), call.layout.to_canonical(other))
        return dw.transpose(np.argsort(call.kernel_axes))
    weight = other.transpose(call.kernel_axes)
    if call.problem.map is Map.FORWARD:
        y = convolve(problem, pad(x), weight)
    else:
        y = convolve(problem, x, weight)
        if call.window.pad_mode:  # the adjoint of copying cells into the padding adds them back
            unpadded = jnp.zeros_like(y, shape=(y.shape[0], *call.unpadded_size, y.shape[-1]))
            (y,) = jax.vjp(pad, unpadded)[1](y)
    if bias is not None:
        wide = checks.wide_dtype(call.dtype)  # so the bias's gradient is summed in float32
        y = (y.astype(wide) + lax.broadcast_to_rank(bias.astype(wide), y.ndim)).astype(call.dtype)
    return call.layout.from_canonical(y)


def _kernel_size(weight: Array, axes: Ints) -> Ints:
    return tuple(weight.shape[axis] for axis in axes[:-2])


def _parse_layout(layout: Any, x: Array, window: ConvWindow, source: str) -> Layout:
    rank = len(window.kernel_size)
    if x.ndim not in (rank + 1, rank + 2):
        raise ValueError(
            f"x must have {rank + 2} axes ({rank + 1} without a batch) for the {rank}-D {source}, "
            f"got shape {x.shape}"
        )
    order = Layout.parse(layout, x.shape, batched=x.ndim == rank + 2)
    if (named := len(order.spatial_size(x.shape))) != rank:
        raise ValueError(f"layout {layout!r} has {named} spatial axes, but the {source} has {rank}")
    return order


def _infer_rank(x: Array, kernel_size: Any, layout: Any, kernel_layout: Any) -> int:
    """The number of spatial axes, when there is no weight to tell it."""
    length = len(kernel_size) if checks.is_sequence(kernel_size) else 0
    if length > 1 or (length == 1 and x.ndim == 2):
        rank = length
    elif isinstance(kernel_layout, str) and len(kernel_layout) == x.ndim + 1:
        rank = x.ndim - 1
    else:
        rank = x.ndim - 1 - Layout.parse(layout, x.shape, batched=x.ndim > 2).batched
    if not 1 <= rank <= 3:
        raise ValueError(
            f"x of shape {x.shape} and kernel_size {kernel_size!r} must give 1, 2 or 3 spatial axes"
        )
    return rank


def _check_channels(
    x: Array, weight: Array, bias: Any, layout: Layout, axes: Ints, groups: int, transposed: bool
) -> list[Array]:
    """Returns the bias in a list, which is empty without one."""

    def channels(axes: Ints) -> tuple[int, int]:
        per_group, whole = weight.shape[axes[-2]] * groups, weight.shape[axes[-1]]
        return (whole, per_group) if transposed else (per_group, whole)

    (inputs, outputs), found, rank = channels(axes), layout.channels(x.shape), len(axes) - 2
    if found != inputs:
        hints = layout.hint(x.shape, inputs)
        spatial = spatial_letters(rank)
        for name in (f"{spatial}IO", f"OI{spatial}" if transposed else f"IO{spatial}"):
            if not hints and channels(kernel_axes(name, rank, transposed))[0] == found:
                hints += f"; if weight's axes are {name}, pass kernel_layout={name!r}"
        if not transposed and inputs and found % inputs == 0:
            hints += f"; a grouped convolution needs groups={found // inputs * groups}"
        raise ValueError(
            f"x of shape {x.shape} has {found} channels, but weight of shape {weight.shape} with "
            f"groups={groups} expects {inputs}{hints}"
        )
    if (whole := weight.shape[axes[-1]]) % groups:
        side = "input" if transposed else "output"
        raise ValueError(f"groups={groups} must divide the {whole} {side} channels of weight {weight.shape}")
    if bias is None:
        return []
    bias = checks.as_array("bias", bias)
    checks.require_per_channel("bias", bias, outputs, "output channel")
    return [bias]


def _check_cotangent(x: Array, dy: Array, layout: Layout, size: Ints, groups: int) -> None:
    batch = x.shape[: layout.batched]
    if dy.ndim != x.ndim or dy.shape[: layout.batched] != batch or layout.spatial_size(dy.shape) != size:
        raise ValueError(
            f"dy must have the shape of conv's output, with batch {batch} and spatial size {size} for x of "
            f"shape {x.shape}, got shape {dy.shape}: check kernel_size, stride, padding and layout"
        )
    for name, array in (("x", x), ("dy", dy)):
        if (channels := layout.channels(array.shape)) % groups:
            raise ValueError(f"groups={groups} must divide the {channels} channels of {name} {array.shape}")
