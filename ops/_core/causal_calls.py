"""Checks `causal_conv`'s arguments, and describes its problems."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from . import checks
from .cases import Case
from .choice import Choice, current_choice
from .conv_calls import parse_dtype
from .conv_problem import Map
from .halo import Cut, parse_cuts
from .layout import Layout, kernel_axes
from .words import by, listed


class Lags(NamedTuple):
    """The problem of one of the three maps. Time is its arrays' last axis, or the one before the channels."""

    map: Map
    taps: int
    dilation: int
    past: int  # how many tokens x has before the result's first: none, or a whole state
    time: int  # that axis: -1 or -2
    dtype: np.dtype  # of x and dy as operands. The weight and all results are at least float32.
    choice: Choice
    operator: str = "causal_conv"

    @property
    def history(self) -> int:
        """The length of a state."""
        return (self.taps - 1) * self.dilation

    @property
    def lags(self) -> range:
        """How far back each kernel position reads."""
        return range(self.history, -1, -self.dilation)


class Tokens(Case[Lags]):
    """Of `causal_conv`. Its operands are the map's two, and perhaps each token's reach."""

    @staticmethod
    def result_types(problem: Lags, *types: Any) -> list[Any]:
        shape = list(types[0].shape)
        if problem.map is Map.WEIGHT_GRAD:
            shape[-3], shape[problem.time] = problem.taps, 1
        else:
            shape[problem.time] += problem.past if problem.map is Map.INPUT_GRAD else -problem.past
        return [types[0].update(shape=tuple(shape), dtype=checks.wide_dtype(problem.dtype), weak_type=False)]

    @property
    def is_masked(self) -> bool:
        return len(self.types) > 2

    @property
    def length(self) -> int:
        """Of y."""
        return self.types[0].shape[self.problem.time] - self.problem.past * (
            self.problem.map is not Map.INPUT_GRAD
        )

    @property
    def part(self) -> str:
        return dict(zip(Map, ("forward", "input gradient", "weight gradient")))[self.problem.map]

    @property
    def shapes(self) -> str:
        problem = self.problem
        words = [f"{problem.dtype} {by(*self.types[0].shape)}", f"kernel {problem.taps}"]
        words += [f"dilation {problem.dilation}"] * (problem.dilation > 1)
        return ", ".join(words + ["with state"] * bool(problem.past) + ["masked"] * self.is_masked)

    @property
    def key(self) -> str:
        problem = self.problem
        return listed(
            f"causal {problem.map.name.lower()} {problem.dtype}",
            of=self.types[0].shape,
            **{name: getattr(problem, name) for name in ("taps", "dilation", "past", "time")},
            masked=self.is_masked,
            sharded=not self.site.is_local,
        )

    @property
    def work(self) -> float:
        return (self.problem.taps + 1) * math.prod(self.types[0].shape)


class CausalCall(NamedTuple):
    problem: Lags  # as if there were no state
    batched: bool
    cut: Cut | None


class CausalArrays(NamedTuple):
    """All have three axes, and broadcast against x. The weight's kernel positions stand for the batch."""

    x: Array
    weight: Array
    bias: Array | None
    state: Array | None
    ids: Array | None
    lengths: Array | None


def parse_causal(
    x: Any, weight: Any, bias: Any, state: Any, segment_ids: Any, lengths: Any, **options: Any
) -> tuple[CausalCall, CausalArrays]:
    x, weight = checks.as_array("x", x), checks.as_array("weight", weight)
    layout = _parse_layout(options["layout"], x)
    weight = _parse_weight(weight, options["kernel_layout"], x, layout)
    if options["activation"] is not None and not callable(options["activation"]):
        raise TypeError(
            f"activation must be a function, such as jax.nn.silu, or None, got {options['activation']!r}"
        )
    bias, state = (a if a is None else checks.as_array(n, a) for n, a in (("bias", bias), ("state", state)))
    dtype = parse_dtype(options["dtype"], *(a for a in (x, weight, bias, state) if a is not None))
    dilation, time = checks.per_axis("dilation", options["dilation"], 1, 1)[0], -1 - layout.channels_last
    problem = Lags(Map.FORWARD, len(weight), dilation, 0, time, dtype, current_choice())
    cuts, (length,) = parse_cuts(options["split_over"], x, layout)
    if cuts and length // cuts[0].parts < max(problem.history, 1):
        raise ValueError(
            f"{cuts[0]} of {length // cuts[0].parts} tokens, too few for a halo of {problem.history}: use "
            "fewer devices"
        )
    batch = x.shape[: layout.batched]
    if bias is not None:
        checks.require_per_channel("bias", bias, weight.shape[-1], "channel")
        bias = jnp.expand_dims(bias, (0, time))
    if state is not None:
        _check_state(state, x, problem)
    if segment_ids is not None:
        segment_ids = _parse_integers("segment_ids", segment_ids, (*batch, x.shape[time]), "token")
        segment_ids = jnp.expand_dims(segment_ids, -3 - time)
    if lengths is not None:
        lengths = _parse_lengths(lengths, batch, length)[..., None, None]
    x, state, segment_ids, lengths = (
        a if a is None or layout.batched else a[None] for a in (x, state, segment_ids, lengths)
    )
    arrays = CausalArrays(x, jnp.moveaxis(weight, 1, time), bias, state, segment_ids, lengths)
    return CausalCall(problem, layout.batched, cuts[0] if cuts else None), arrays


def _parse_layout(name: Any, x: Array) -> Layout:
    layout = Layout.parse(name, x.shape, batched=x.ndim > 2)
    if len(layout.spatial_size(x.shape)) != 1:
        raise ValueError(
            f"x must have a batch, channels and time, or the last two alone, got shape {x.shape} in layout "
            f"{name!r}: a single token needs a time axis of 1"
        )
    return layout


def _parse_weight(weight: Array, kernel_layout: Any, x: Array, layout: Layout) -> Array:
    """As `(k, 1, C)`."""
    channels, axes = layout.channels(x.shape), kernel_axes(kernel_layout, 1, transposed=False)
    hint = ": give a (C, k) weight its middle axis with weight[:, None]" if weight.ndim == 2 else ""
    if weight.ndim == 3:
        ordered = weight.transpose(axes)
        if ordered.shape[1:] == (1, channels) and len(ordered):
            return ordered
        hint = layout.hint(x.shape, ordered.shape[2]) if ordered.shape[2] != channels else ""
        if weight.shape[1:] == (1, channels) and kernel_layout is None:
            hint += "; if weight's axes are LIO, pass kernel_layout='LIO'"
    wanted = ", ".join(str(("k", 1, channels)[axis]) for axis in np.argsort(axes))
    raise ValueError(
        f"weight must have shape ({wanted}), with k at least 1, for the {channels} channels of x of shape "
        f"{x.shape}, got shape {weight.shape}{hint}"
    )


def _check_state(state: Array, x: Array, problem: Lags) -> None:
    wanted = list(x.shape)
    wanted[problem.time] = problem.history
    if state.shape != tuple(wanted):
        raise ValueError(
            f"state must have shape {tuple(wanted)}, the last (k - 1) * dilation = {problem.history} inputs "
            f"laid out as x is, got shape {state.shape}"
        )


def _parse_integers(name: str, value: Any, shape: tuple[int, ...], owner: str) -> Array:
    array = checks.as_array(name, value)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"{name} must be integers, got {array.dtype}")
    if array.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, one value per {owner}, got shape {array.shape}")
    if isinstance(value, np.ndarray) and (value.astype(array.dtype) != value).any():
        raise ValueError(f"{name} must fit in {array.dtype}, to which JAX narrows them: use smaller numbers")
    return array


def _parse_lengths(value: Any, batch: tuple[int, ...], length: int) -> Array:
    lengths = _parse_integers("lengths", value, batch, "row")
    if not checks.is_traced(value) and checks.are_known(length):
        known = np.asarray(value)
        if ((known < 0) | (known > length)).any():
            raise ValueError(
                f"lengths must lie between 0 and x's {length} tokens, got {known.min()} to {known.max()}"
            )
    return lengths.astype(np.int32).clip(0, jnp.int32(length))
