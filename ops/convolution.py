"""Convolution, transposed convolution and the weight gradient: three views of one sum.

Along each spatial axis, output pixel p reads input pixel q at kernel position k, where

    q(p, k) = p * stride + k * dilation - low,

`low` is the padding before the axis, and pixels outside the input count as zero. Inside this file the arrays
are `x (N, *input_size, C)`, `w (*kernel_size, C / groups, O)` and `y (N, *output_size, O)`.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from ._core import conv_faults, conv_parts
from ._core.cases import Layer
from ._core.checks import IntsLike, wide_dtype
from ._core.conv_calls import ConvCall, parse_layer, parse_weight_grad
from ._core.conv_problem import Map, Problem, padded, swap_channels
from ._core.declare import Operator
from ._core.halo import SplitLike
from ._core.window import PaddingLike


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
        dilation: The distance between kernel positions: an int, or one per spatial axis.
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
    return _run(*parse_layer(Map.FORWARD, **locals()))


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
        output_padding: Pixels to add at each axis's end, fewer than `max(stride, dilation)`.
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
    return _run(*parse_layer(Map.INPUT_GRAD, **locals()))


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
    return _run(*parse_weight_grad(**locals()))


@functools.partial(jax.jit, static_argnums=0)
def _run(call: ConvCall, *arrays: Array) -> Array:
    return conv_parts.on_devices(_compute, call, *arrays)


def _compute(call: ConvCall, x: Array, other: Array, bias: Array | None = None) -> Array:
    """Moves the channels last, pads, convolves and adds the bias."""
    problem, axes = call.after_padding(), call.problem.kernel_axes
    assert axes
    x, other = call.layout.to_canonical(x.astype(call.dtype)), other.astype(call.dtype)
    if problem.map is Map.WEIGHT_GRAD:
        dw = _like_lax(convolve, problem, call.pad(x), call.layout.to_canonical(other))
        return dw.transpose(np.argsort(axes))
    y = _like_lax(convolve, problem, call.pad(x) if problem.map is Map.FORWARD else x, other.transpose(axes))
    if problem.map is Map.INPUT_GRAD and call.pad_mode:  # the adjoint of copying pixels adds them back
        unpadded = jnp.zeros_like(y, shape=(y.shape[0], *call.problem.input_size, y.shape[-1]))
        (y,) = jax.vjp(call.pad, unpadded)[1](y)
    if bias is not None:
        wide = wide_dtype(call.dtype)  # so the bias's gradient is summed in float32
        y = (y.astype(wide) + lax.broadcast_to_rank(bias.astype(wide), y.ndim)).astype(call.dtype)
    return call.layout.from_canonical(y)


# y[n, p, o] = Σ over k, i of  x[n, q(p, k), i] w[k, i, o]
def forward(x: Array, w: Array, problem: Problem) -> Array:
    x, padding = conv_faults.shifted_first(x, problem.padding)
    return lax.conv_general_dilated(
        x,
        w,
        problem.stride,
        padding,
        rhs_dilation=problem.dilation,
        dimension_numbers=_numbers(problem, "N*C", "*IO", "N*C"),
        feature_group_count=problem.groups,
        precision=problem.precision,
    )


# dx[n, q, i] = Σ over o, and over the p, k with q(p, k) = q, of  dy[n, p, o] w[k, i, o]
#
# Those pairs have  p * stride = q - k * dilation + low.  So put stride - 1 zeros between dy's pixels, and
# flip the kernel, which turns -k into +k. That leaves a convolution at stride 1, from O channels to I.
def input_grad(dy: Array, w: Array, problem: Problem) -> Array:
    is_dense, axes = problem.groups == 1, zip(problem.spans, problem.low, problem.high)
    padding = [(span - 1 - low, span - 1 - high) for span, low, high in axes]
    if not problem.is_strided:  # these two steps only avoid faults of the compiler
        dy, padding = conv_faults.shifted_first(dy, padding)
    extra = conv_faults.cells_against_an_abort(problem, padding)
    dx = lax.conv_general_dilated(
        dy,
        jnp.flip(w if is_dense else swap_channels(w, problem.groups), range(problem.rank)),
        (1,) * problem.rank,
        [(low, high + more) for (low, high), more in zip(padding, extra)],
        lhs_dilation=problem.stride,
        rhs_dilation=problem.dilation,
        dimension_numbers=_numbers(problem, "N*C", "*OI" if is_dense else "*IO", "N*C"),
        feature_group_count=problem.groups,
        precision=problem.precision,
    )
    return padded(dx, [(0, -more) for more in extra]) if any(extra) else dx


# dw[k, i, o] = Σ over n, p of  x[n, q(p, k), i] dy[n, p, o]
#
# Here dy slides over x as a kernel would. The batch is summed over, and stride and dilation trade places.
def weight_grad(x: Array, dy: Array, problem: Problem) -> Array:
    x, padding = conv_faults.shifted_first(x, list(zip(problem.low, problem.high)))
    return lax.conv_general_dilated(
        x,
        dy,
        problem.dilation,
        padding,
        rhs_dilation=problem.stride,
        dimension_numbers=_numbers(problem, "C*N", "I*O", "*NC"),
        batch_group_count=problem.groups,
        precision=problem.precision,
    )


def _numbers(problem: Problem, lhs: str, rhs: str, out: str) -> tuple[str, str, str]:
    """`lax`'s names for the axes, with a star for the spatial ones."""
    spatial = "DHW"[-problem.rank :]
    return lhs.replace("*", spatial), rhs.replace("*", spatial), out.replace("*", spatial)


def solve(problem: Problem, lhs: Array, rhs: Array) -> Array:
    function = {Map.FORWARD: forward, Map.INPUT_GRAD: input_grad, Map.WEIGHT_GRAD: weight_grad}[problem.map]
    return function(lhs, rhs, problem)


# The scalar  T(x, w, y) = Σ over n, p, k, i, o of  x[n, q(p, k), i] w[k, i, o] y[n, p, o]  is linear in each
# argument, and the three maps above are its partial derivatives:
#
#     forward(x, w) = ∂T/∂y      input_grad(y, w) = ∂T/∂x      weight_grad(x, y) = ∂T/∂w
#
# Pairing any map's result with its cotangent gives T again, with the cotangent in the result's place. So an
# operand's gradient is the map that yields that operand, from the other operand and the cotangent.
def _gradient(problem: Problem, number: int, operands: Sequence[Array], cotangent: Array) -> Array:
    given = dict(zip(problem.map.arrange(x="x", w="w", y="y"), [*operands, cotangent]))
    which = problem.map.arrange(x=Map.INPUT_GRAD, w=Map.WEIGHT_GRAD, y=Map.FORWARD)[number]
    gradient = problem._replace(map=which, gradient_of=problem.map)
    return _like_lax(convolve.bind, gradient, *which.arrange(**given)[:2])


_like_lax = functools.partial(conv_parts.seen_as_lax, solve)
convolve: Operator = Operator(
    "conv",
    Layer,
    functools.partial(conv_faults.on_lax, solve),
    _gradient,
    batch=lambda *arguments: conv_parts.as_one(convolve.bind, *arguments),
    workaround=conv_faults.split_safely,
)
