"""Checks a convolution's arguments, and freezes them into a `ConvCall`."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from . import checks
from .checks import Ints
from .choice import current_choice
from .conv_problem import Map, Problem, padded
from .halo import Cut, parse_cuts
from .layout import Layout, kernel_axes, spatial_letters, weight_rank
from .window import Pairs, Window, require_cells

_OPERATORS = dict(zip(Map, ("conv", "conv_transpose", "conv_weight_grad")))
_PAD_MODES = {"zeros": None, "reflect": "reflect", "replicate": "edge", "circular": "wrap"}
# Any other dot algorithm needs "highest": a GPU's "high" is TF32, with 11 bits.
_ALGORITHMS = dict.fromkeys(["F16_F16_F16", "F16_F16_F32", "TF32_TF32_F32"], "high")
_ALGORITHMS |= {name: "default" for name in lax.DotAlgorithmPreset.__members__ if "F8" in name}
_ALGORITHMS |= dict.fromkeys(["DEFAULT", "BF16_BF16_BF16", "BF16_BF16_F32"], "default")


class ConvCall(NamedTuple):
    problem: Problem  # as if the padding were zeros
    padding: Pairs
    pad_mode: str | None  # jnp.pad's name, or None for zeros
    layout: Layout
    dtype: np.dtype
    cuts: tuple[Cut, ...]

    def pad(self, image: Array) -> Array:
        """Zeros are never stored, but any other padding is copied into x first."""
        if not self.pad_mode:
            return image
        if checks.are_known(*image.shape[1:-1]):
            return jnp.pad(image, ((0, 0), *self.padding, (0, 0)), self.pad_mode)
        return _pad_symbolic(image, self.padding, self.pad_mode)

    def after_padding(self) -> Problem:
        if not self.pad_mode:
            return self.problem
        size = tuple(n + sum(pair) for n, pair in zip(self.problem.input_size, self.padding))
        return self.problem._replace(input_size=size, low=(0,) * len(size))


def parse_layer(which: Map, x: Any, weight: Any, bias: Any, **options: Any) -> tuple[Any, ...]:
    """The call of `conv` or `conv_transpose`, then its arrays."""
    x, weight, transposed = (
        checks.as_array("x", x),
        checks.as_array("weight", weight),
        which is Map.INPUT_GRAD,
    )
    axes = kernel_axes(options["kernel_layout"], weight_rank(weight.shape), transposed)
    window, groups = _parse_window(tuple(weight.shape[axis] for axis in axes[:-2]), options)
    order = _parse_layout(options["layout"], x, window, f"weight of shape {weight.shape}")
    arrays = x, weight, *_check_channels(x, weight, bias, order, axes, groups, transposed)
    cuts, size = parse_cuts(options["split_over"], x, order)
    if transposed:
        sizes = _transposed_size(window, size, options["output_padding"], options["output_size"]), size
    else:
        sizes = size, window.output_size(size, "weight's kernel")
    return _call(which, window, groups, sizes, order, axes, arrays, options)._replace(cuts=cuts), *arrays


def parse_weight_grad(x: Any, dy: Any, kernel_size: Any, **options: Any) -> tuple[ConvCall, Array, Array]:
    x, dy = checks.as_array("x", x), checks.as_array("dy", dy)
    rank = _infer_rank(x, kernel_size, options["layout"], options["kernel_layout"])
    axes = kernel_axes(options["kernel_layout"], rank, transposed=False)
    window, groups = _parse_window(checks.per_axis("kernel_size", kernel_size, rank, 1), options)
    order = _parse_layout(options["layout"], x, window, f"kernel_size {window.kernel_size}")
    sizes = (size := order.spatial_size(x.shape)), window.output_size(size, "weight's kernel")
    _check_cotangent(x, dy, order, sizes[1], groups)
    return _call(Map.WEIGHT_GRAD, window, groups, sizes, order, axes, (x, dy), options), x, dy


def _parse_window(kernel_size: Ints, options: dict[str, Any]) -> tuple[Window, int]:
    if 0 in kernel_size:
        raise ValueError(f"weight must have at least one tap per axis, got a kernel of {kernel_size}")
    window = Window.parse(kernel_size, options["stride"], options["dilation"], options["padding"])
    return window, checks.as_int("groups", options["groups"], 1)


def _call(
    which: Map,
    window: Window,
    groups: int,
    sizes: tuple[Ints, Ints],
    layout: Layout,
    axes: Ints,
    arrays: tuple[Array, ...],
    options: dict[str, Any],
) -> ConvCall:
    padding = window.pairs(sizes[0])
    moves = window.kernel_size, window.stride, window.dilation, tuple(low for low, _ in padding)
    precision = parse_precision(options["precision"])
    problem = Problem(which, *sizes, *moves, groups, precision, current_choice(), _OPERATORS[which], axes)
    mode = _PAD_MODES[checks.as_choice("padding_mode", options["padding_mode"], list(_PAD_MODES))]
    return ConvCall(problem, padding, mode, layout, parse_dtype(options["dtype"], *arrays), ())


def _transposed_size(window: Window, size: Ints, output_padding: Any, output_size: Any) -> Ints:
    """The size that `conv_transpose` gives."""
    require_cells(size)
    extra = checks.per_axis("output_padding", output_padding, len(size), 0)
    if output_size is not None and any(extra):
        raise ValueError(f"pass output_padding or output_size, not both; got {extra} and {output_size!r}")
    smallest, largest = _transposed_range(window, size)
    if output_size is not None:
        if checks.is_sequence(output_size) and not checks.are_known(*output_size):
            return tuple(output_size)
        result = checks.per_axis("output_size", output_size, len(size), 1)
        if not all(low <= n <= high for low, n, high in zip(smallest, result, largest)):
            raise ValueError(
                f"output_size must lie between {smallest} and {largest} for x's spatial size {size}, "
                f"stride {window.stride} and padding {window.padding!r}, got {result}"
            )
        return result
    if isinstance(window.padding, str):
        if any(extra):
            raise ValueError(
                f"output_padding must be 0 with padding={window.padding!r}, which fixes the size at "
                f"{largest}, got {extra}: pass output_size for a smaller one"
            )
        return largest
    result = tuple(n + more for n, more in zip(smallest, extra))
    if any(n > high for n, high in zip(result, largest)):
        raise ValueError(
            f"output_padding must be smaller than stride {window.stride} or dilation {window.dilation}, "
            f"got {extra}"
        )
    if any(checks.are_known(n) and n < 1 for n in result):
        raise ValueError(
            f"padding {window.padding} crops the output to size {result}, expected at least one cell: "
            "conv_transpose's padding removes cells"
        )
    return tuple(jax.core.max_dim(n, 0) for n in result)


def _transposed_range(window: Window, size: Ints) -> tuple[Ints, Ints]:
    if window.padding == "causal":
        pairs = [(0, max(span - stride, 0)) for span, stride in zip(window.spans, window.stride)]
        raise ValueError(
            "conv_transpose has no padding='causal': a causal decoder crops (0, k - stride) from each "
            f"axis, so pass padding={pairs}"
        )
    if isinstance(window.padding, str):
        largest = tuple(n * stride for n, stride in zip(size, window.stride))
        return tuple(n - stride + 1 for n, stride in zip(largest, window.stride)), largest
    axes = zip(size, window.stride, window.spans, window.padding)
    smallest = tuple((n - 1) * stride + span - sum(pair) for n, stride, span, pair in axes)
    return smallest, tuple(n + max(s, d) - 1 for n, s, d in zip(smallest, window.stride, window.dilation))


def _parse_layout(layout: Any, x: Array, window: Window, source: str) -> Layout:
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


def parse_dtype(dtype: Any, *arrays: Array) -> np.dtype:
    """The type to compute in and return."""
    promoted = jnp.result_type(*arrays)
    if dtype is None:
        if not jnp.issubdtype(promoted, jnp.inexact):
            raise TypeError(
                f"x and its partner must not both be integers, got {promoted}: pass dtype='float32'"
            )
        return promoted
    try:
        chosen = jnp.dtype(jnp.result_type(dtype) if dtype is float or dtype is complex else dtype)
    except TypeError:
        raise TypeError(f"dtype must be a floating-point or complex type, got {dtype!r}") from None
    if not jnp.issubdtype(chosen, jnp.inexact):
        raise TypeError(f"dtype must be a floating-point or complex type, got {chosen}")
    if jnp.issubdtype(promoted, jnp.complexfloating) and not jnp.issubdtype(chosen, jnp.complexfloating):
        raise TypeError(
            f"dtype {chosen} would drop the imaginary part of {promoted} inputs: use a complex type"
        )
    if jax.dtypes.canonicalize_dtype(chosen) != chosen:
        raise ValueError(f"dtype {chosen} needs 64-bit mode: call jax.config.update('jax_enable_x64', True)")
    return chosen


def parse_precision(precision: Any) -> tuple[lax.Precision, lax.Precision]:
    """Convolutions have no dot algorithms, so one stands for the least precision that is as exact."""
    if precision is None:
        precision = jax.config.values["jax_default_matmul_precision"] or "default"
    name = precision.name if isinstance(precision, lax.DotAlgorithmPreset) else precision
    if isinstance(name, str) and name.upper() in lax.DotAlgorithmPreset.__members__:
        precision = _ALGORITHMS.get(name.upper(), "highest")
    elif isinstance(precision, lax.DotAlgorithm):
        precision = "highest"
    items = precision if isinstance(precision, (tuple, list)) else (precision, precision)
    try:
        first, second = (lax.Precision(item.lower() if isinstance(item, str) else item) for item in items)
    except (TypeError, ValueError):
        raise ValueError(
            "precision must be None, 'default', 'high', 'highest', a lax.Precision or a "
            f"lax.DotAlgorithmPreset or its name, got {precision!r}"
        ) from None
    return first, second


def _pad_symbolic(image: Array, pairs: Pairs, mode: str) -> Array:
    """`jnp.pad` along the spatial axes, with no need to know that they are longer than the padding."""
    shape, image = image.shape, padded(image, [(0, 1)] * len(pairs))  # `take` refuses what may be empty
    for axis, (low, high) in enumerate(pairs, 1):
        size = jnp.int32(shape[axis])
        cells = lax.iota(size.dtype, shape[axis] + low + high) - jnp.int32(low)
        if mode == "reflect":
            cells = size - 1 - abs(cells % jnp.maximum(2 * size - 2, 1) - (size - 1))
        image = jnp.take(
            image, cells % size if mode == "wrap" else cells.clip(0, size - 1), axis, mode="clip"
        )
    return image
