"""`causal_conv`: the short depthwise convolution of sequence models, with packed documents and a state.

Kernel position j reads the token that lies lag(j) = (k - 1 - j) * dilation back. A token's reach is how far
back its document goes, and -1 for padding. So in each channel,

    z[t] = b + Σ over the j with lag(j) <= reach[t] of  w[j] x[t - lag(j)],        y = activation(z).

Inside this file x keeps its layout, and every other array has three axes that broadcast against it.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from ._core import faults
from ._core.causal_calls import CausalArrays, CausalCall, Lags, Tokens, parse_causal
from ._core.checks import IntsLike, are_known, wide_dtype
from ._core.conv_problem import Map
from ._core.declare import Operator, hand_derived
from ._core.halo import Cut, SplitLike
from ._core.masks import keep_real
from ._core.sharding import auto_sharded, on_each_device, spec_of

# `shifted`, or another way to compute it.
Shift = Callable[[Array, int, int, int], Array]


def causal_conv(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    state: ArrayLike | None = None,
    *,
    segment_ids: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    activation: Callable[[Array], Array] | None = None,
    dilation: IntsLike = 1,
    layout: str = "channels_first",
    kernel_layout: str | None = None,
    dtype: DTypeLike | None = None,
    split_over: SplitLike = None,
) -> tuple[Array, Array]:
    """Computes `activation(conv(x) + bias)` for a depthwise 1-D convolution that is padded on the left.

    Args:
        x: `(N, C, T)`, or `(N, T, C)` with channels last. `N` may be absent, here and below.
        weight: `(C, 1, k)`, whatever `layout` is. Its last position multiplies the current token.
        bias: `(C,)`.
        state: The `(k - 1) * dilation` inputs before `x`, oldest first, in its layout. By default, zeros.
        segment_ids: `(N, T)` integers. A run of equal ids is a document, and nothing passes between two.
            `state` belongs to the first.
        lengths: `(N,)` integers, for rows that are padded on the right. Later positions give 0.
        activation: An elementwise function, such as `jax.nn.silu`. It is given at least float32.
        dilation: The distance between kernel positions.
        layout: "channels_first", "channels_last", or spelled out, such as "NLC".
        kernel_layout: Another order of the weight's axes, such as "LIO".
        dtype: The type that `x` is read in and `y` is returned in. By default, the inputs' promoted type.
        split_over: The mesh axis or mapped axis that splits time. Its devices then exchange only halos.

    Returns:
        `y`, of `x`'s shape, and the state after each row's last token, with only that document's inputs.

    Example:
        >>> x, weight = jnp.array([[[1.0, 2.0, 3.0, 4.0]]]), jnp.array([[[10.0, 1.0]]])
        >>> y, state = ops.causal_conv(x, weight, segment_ids=jnp.array([[0, 0, 1, 1]]))
        >>> y.tolist(), state.tolist()
        ([[[1.0, 12.0, 3.0, 34.0]]], [[[4.0]]])
    """
    call, arrays = parse_causal(**locals())

    # The activation stays outside `jit`, whose cache would not see the values that it closes over.
    def layer(arrays: CausalArrays) -> tuple[Array, Array]:
        z, is_real, last = _run(call, activation is not None, arrays)
        if not call.batched:
            z, is_real, last = jax.tree.map(lambda array: array[0], (z, is_real, last))
        y = z if activation is None else keep_real(is_real, _activated(activation, z))
        return y.astype(call.problem.dtype), last

    # The backward pass keeps only the inputs, and computes z again for the activation's slope.
    return jax.checkpoint(layer, prevent_cse=activation is not None)(arrays)


def _activated(activation: Callable[[Array], Array], z: Array) -> Array:
    y = activation(z)
    if (found := getattr(y, "shape", type(y).__name__)) != z.shape:
        raise ValueError(f"activation must be elementwise, but for shape {z.shape} it gave {found}")
    return y


@functools.partial(jax.jit, static_argnums=(0, 1))
def _run(call: CausalCall, has_activation: bool, arrays: CausalArrays) -> Any:
    """Calls `_compute` on each device's rows, channels and part of time."""
    cut, time = call.cut, call.problem.time

    def spec(rows: Any, tokens: Any, channels: Any) -> PartitionSpec:
        return PartitionSpec(rows, *((tokens, channels) if time == -2 else (channels, tokens)))

    rows, channels = spec_of(arrays.x)[0], spec_of(arrays.x)[-3 - time]
    tokens = cut.name if cut and not cut.is_mapped else None
    of_x, of_weight = spec(rows, tokens, channels), spec(None, None, channels)
    of_state, of_ids = spec(rows, None, channels), spec(rows, tokens, None)
    specs = of_x, of_weight, of_weight, of_state, of_ids, PartitionSpec(rows)
    given = CausalArrays._make(None if array is None else own for array, own in zip(arrays, specs))
    results = of_x, None if arrays.lengths is None else of_ids, of_state
    compute = functools.partial(_compute, call, has_activation)
    if any(of_x):
        return on_each_device(compute, [given], results, arrays)
    return auto_sharded(compute, results, arrays)


def _compute(
    call: CausalCall, has_activation: bool, arrays: CausalArrays
) -> tuple[Array, Array | None, Array]:
    """z, which of its tokens are real, and the new state."""
    x, weight, bias, state, ids, lengths = arrays
    problem, cut, length = call.problem, call.cut, x.shape[call.problem.time]
    if cut:
        state = _state_of_part(problem, cut, x, state, ids)
        lengths = None if lengths is None else lengths - lax.axis_index(cut.name) * length
    reach = None if ids is None else _reach(problem, ids)
    last = _last_inputs(problem, x, state, reach, lengths)
    if cut:
        last = _from_last_part(cut, last, length, lengths)
    is_real = None if lengths is None else places_of(problem, length) < lengths
    if is_real is not None:
        reach = jnp.where(is_real, np.int32(problem.history) if reach is None else reach, np.int32(-1))
    wide, masks = wide_dtype(problem.dtype), [] if reach is None else [reach]
    z = _convolved(problem, x.astype(problem.dtype), weight.astype(wide), state, *masks)
    z = z if bias is None else z + bias.astype(wide)
    return keep_real(is_real, _before_activation(problem.dtype, z) if has_activation else z), is_real, last


def _convolved(problem: Lags, x: Array, w: Array, state: Array | None, *reach: Array) -> Array:
    """Only the first `history` tokens read the state, so only they are copied to join it."""
    time, history, length = problem.time, problem.history, x.shape[problem.time]

    def after(state: Array, x: Array, *reach: Array) -> Array:
        joined = jnp.concatenate([state.astype(x.dtype), x], time)
        return lagged_sums(problem._replace(past=history), joined, w, *reach)

    if state is None or not history:
        return lagged_sums(problem, x, w, *reach)
    if not are_known(length) or length <= 2 * history:
        return after(state, x, *reach)
    first = after(state, *(lax.slice_in_dim(array, 0, history, axis=time) for array in (x, *reach)))
    is_first = places_of(problem, length) < history
    return jnp.where(is_first, shifted(first, time, 0, length - history), lagged_sums(problem, x, w, *reach))


def places_of(problem: Lags, length: int) -> Array:
    return jnp.expand_dims(lax.iota(np.int32, length), (0, -3 - problem.time))


def _reach(problem: Lags, ids: Array) -> Array:
    """How far back each token's document goes, up to `history` tokens."""
    time, history = problem.time, problem.history
    places = places_of(problem, ids.shape[time])
    is_start = (ids != shifted(ids, time, 1)) & (places > 0)  # the first document goes on in the state
    window, padding = [1] * 3, [(0, 0)] * 3
    window[time], padding[time] = history + 1, (history, 0)
    starts = jnp.where(is_start, places, np.int32(-history))
    start = lax.reduce_window(starts, np.int32(-history), lax.max, window, (1, 1, 1), padding)
    return jnp.minimum(places - start, history)


def _last_inputs(
    problem: Lags, x: Array, state: Array | None, reach: Array | None, lengths: Array | None
) -> Array:
    """The state after each row's last token. Inputs of earlier documents become zeros."""
    time, history, length = problem.time, problem.history, x.shape[problem.time]
    places = places_of(problem, history)

    def last(array: Array) -> Array:
        if lengths is None:
            return lax.slice_in_dim(array, length, length + history, axis=time)
        return jnp.take_along_axis(array, lengths.clip(0, jnp.int32(length)) + places, time, mode="clip")

    inputs = last(shifted(x, time, history, history) if state is None else jnp.concatenate([state, x], time))
    if reach is None or not history:
        return inputs
    reaches = last(shifted(reach, time, history, history, fill=history))
    return keep_real(history - 1 - places <= lax.index_in_dim(reaches, history - 1, time), inputs)


def _state_of_part(problem: Lags, cut: Cut, x: Array, state: Array | None, ids: Array | None) -> Array:
    """What the part before leaves, unless a document ends with it. The first part gets the given state."""
    ring = [(index, (index + 1) % cut.parts) for index in range(cut.parts)]
    halo = _last_inputs(problem, x, None, None if ids is None else _reach(problem, ids), None)
    halo = lax.ppermute(halo, cut.name, ring)
    if ids is not None:
        first, last = (lax.index_in_dim(ids, index, problem.time) for index in (0, -1))
        halo = keep_real(first == lax.ppermute(last, cut.name, ring), halo)
    is_later = lax.axis_index(cut.name) > 0
    return keep_real(is_later, halo) if state is None else jnp.where(is_later, halo, state)


def _from_last_part(cut: Cut, state: Array, length: int, lengths: Array | None) -> Array:
    """The state of the part that holds a row's last token. `lengths` count from each part's own start."""
    index = lax.axis_index(cut.name)
    if lengths is None:
        is_last = index == cut.parts - 1
    else:  # an empty row keeps the first part's
        is_last = ((lengths > 0) | (index == 0)) & (lengths <= length)
    return lax.psum(keep_real(is_last, state), cut.name)


def shifted(array: Array, time: int, steps: int, longer: int = 0, fill: int = 0) -> Array:
    """`array[t - steps]` for `longer` more tokens than it has, with `fill` where that lies outside it."""
    before, after, padding = max(steps, 0), max(longer - steps, 0), [(0, 0, 0)] * array.ndim
    padding[time], start = (before, after, 0), before - steps
    wider = lax.pad(array, np.asarray(fill, array.dtype), padding)
    return lax.slice_in_dim(wider, start, start + array.shape[time] + longer, axis=time)


def lagged(problem: Lags, x: Array, reach: Array | None, shift: Shift) -> Iterator[Array]:
    """For each lag, x[t - lag], or 0 beyond t's reach. A product with a mask would let NaN through."""
    for lag in problem.lags:
        earlier = shift(x, problem.time, lag - problem.past, -problem.past)
        yield keep_real(None if reach is None else reach >= lag, earlier).astype(wide_dtype(x))


def forward(
    problem: Lags, x: Array, w: Array, reach: Array | None = None, *, shift: Shift = shifted
) -> Array:
    terms = map(jnp.multiply, lagged(problem, x, reach, shift), jnp.split(w, problem.taps, -3))
    return functools.reduce(jnp.add, terms)


# dx[q] = Σ over the j with lag(j) <= reach[q + lag(j)] of  w[j] dz[q + lag(j)]
#
# Token q is read by the token that lies each lag ahead, so this is the forward sum run backwards in time. The
# reach is still the reader's. The state's tokens are those with q < 0.
def input_grad(
    problem: Lags, dz: Array, w: Array, reach: Array | None = None, *, shift: Shift = shifted
) -> Array:
    def later(lag: int) -> Array:
        move = problem.time, problem.past - lag, problem.past
        is_read = None if reach is None else shifted(reach >= lag, *move)
        return keep_real(is_read, shift(dz, *move)).astype(w.dtype)

    return functools.reduce(
        jnp.add, map(jnp.multiply, map(later, problem.lags), jnp.split(w, problem.taps, -3))
    )


# dw[j] = Σ over the rows, and the t with lag(j) <= reach[t], of  x[t - lag(j)] dz[t]
def weight_grad(
    problem: Lags, x: Array, dz: Array, reach: Array | None = None, *, shift: Shift = shifted
) -> Array:
    products = (each * dz.astype(each.dtype) for each in lagged(problem, x, reach, shift))
    return jnp.concatenate([each.sum((-3, problem.time), keepdims=True) for each in products], -3)


def in_map(case: Tokens, *arrays: Array, shift: Shift = shifted) -> Array:
    functions: dict[Map, Callable[..., Array]] = {
        Map.FORWARD: forward,
        Map.INPUT_GRAD: input_grad,
        Map.WEIGHT_GRAD: weight_grad,
    }
    return functions[case.problem.map](case.problem, *arrays, shift=shift)


# As for `conv`, the three maps are the partial derivatives of one sum, Σ w[j] x[t - lag(j)] dz[t]. So an
# operand's gradient is the map that yields that operand, from the other operand and the cotangent.
def _gradient(problem: Lags, number: int, arrays: Sequence[Array], cotangent: Array) -> Array | None:
    if number == 2:  # the reach
        return None
    dtypes = problem.map.arrange(x=problem.dtype, w=cotangent.dtype, y=problem.dtype)
    given = dict(zip(problem.map.arrange(x="x", w="w", y="y"), [*arrays[:2], cotangent.astype(dtypes[2])]))
    which = problem.map.arrange(x=Map.INPUT_GRAD, w=Map.WEIGHT_GRAD, y=Map.FORWARD)[number]
    gradient = lagged_sums.bind(problem._replace(map=which), *which.arrange(**given)[:2], *arrays[2:])
    return gradient.astype(dtypes[number])


lagged_sums: Operator = Operator("causal_conv", Tokens, in_map, _gradient, workaround=faults.result_gathered)

# dz = activation'(z) dy, and db = Σ dz. All three gradients read one dz, which is rounded as dy was.
_before_activation = hand_derived(
    lambda _, z: z,
    lambda dtype, _, z, dz: [faults.settled(dz.astype(dtype)).astype(dz.dtype)],
    transposable=True,
)
