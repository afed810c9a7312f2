"""Turns a convolution's options into frozen integers."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from handgrad.ops import _checks
from handgrad.ops._geometry import Geometry, Ints, span

IntsLike = int | Sequence[int]
PaddingLike = str | int | Sequence[int | Sequence[int]]
Pairs = tuple[tuple[int, int], ...]
Precisions = tuple[lax.Precision, lax.Precision]

_PAD_MODES = {"zeros": None, "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


@dataclasses.dataclass(frozen=True)
class Window:
    """How a kernel moves over an image whose size is not known yet."""

    kernel_size: Ints
    stride: Ints
    dilation: Ints
    padding: Pairs | str
    pad_mode: str | None  # jnp.pad's name, or None for zeros
    groups: int

    @classmethod
    def parse(
        cls, kernel_size: Ints, stride: Any, dilation: Any, padding: Any, padding_mode: Any, groups: Any
    ) -> "Window":
        rank = len(kernel_size)
        if 0 in kernel_size:
            raise ValueError(f"weight must have at least one tap per axis, got a kernel of {kernel_size}")
        return cls(
            kernel_size,
            _checks.per_axis("stride", stride, rank, 1),
            _checks.per_axis("dilation", dilation, rank, 1),
            _parse_padding(padding, rank),
            _PAD_MODES[_checks.as_choice("padding_mode", padding_mode, list(_PAD_MODES))],
            _checks.as_int("groups", groups, 1),
        )

    @property
    def spans(self) -> Ints:
        return tuple(map(span, self.kernel_size, self.dilation))

    def pairs(self, size: Ints) -> Pairs:
        """The cells that `conv` adds before and after each axis of an input of this size."""
        if not isinstance(self.padding, str):
            return self.padding
        if self.padding == "causal":
            return tuple((span - 1, 0) for span in self.spans)
        totals = [
            max(span - 1 - (n - 1) % stride, 0) for n, stride, span in zip(size, self.stride, self.spans)
        ]
        lows = [(total + (self.padding == "same_lower")) // 2 for total in totals]
        return tuple((low, total - low) for low, total in zip(lows, totals))

    def output_size(self, size: Ints) -> Ints:
        """The size that `conv` gives."""
        _require_cells(size)
        padded = self._padded(size)
        if any(n < span for n, span in zip(padded, self.spans)):
            raise ValueError(
                f"weight's kernel {self.kernel_size} spans {self.spans} cells at dilation {self.dilation}, "
                f"but x's spatial size {size} is only {padded} with padding: pad more, or check layout"
            )
        return tuple((n - span) // stride + 1 for n, span, stride in zip(padded, self.spans, self.stride))

    def transposed_size(self, size: Ints, output_padding: Any, output_size: Any) -> Ints:
        """The size that `conv_transpose` gives."""
        _require_cells(size)
        extra = _checks.per_axis("output_padding", output_padding, len(size), 0)
        if output_size is not None and any(extra):
            raise ValueError(f"pass output_padding or output_size, not both; got {extra} and {output_size!r}")
        smallest, largest = self._transposed_range(size)
        if output_size is not None:
            result = _checks.per_axis("output_size", output_size, len(size), 1)
            if not all(low <= n <= high for low, n, high in zip(smallest, result, largest)):
                raise ValueError(
                    f"output_size must lie between {smallest} and {largest} for x's spatial size {size}, "
                    f"stride {self.stride} and padding {self.padding!r}, got {result}"
                )
            return result
        if isinstance(self.padding, str):
            if any(extra):
                raise ValueError(
                    f"output_padding must be 0 with padding={self.padding!r}, which fixes the size at "
                    f"{largest}, got {extra}: pass output_size for a smaller one"
                )
            return largest
        result = tuple(n + more for n, more in zip(smallest, extra))
        if any(n > high for n, high in zip(result, largest)):
            raise ValueError(
                f"output_padding must be smaller than stride {self.stride} or dilation {self.dilation}, "
                f"got {extra}"
            )
        if any(n < 1 for n in result):
            raise ValueError(
                f"padding {self.padding} crops the output to size {result}, expected at least one cell: "
                "conv_transpose's padding removes cells"
            )
        return result

    def geometry(self, input_size: Ints, output_size: Ints) -> Geometry:
        """Zeros are never stored; any other padding is added to the input first."""
        low = tuple(low for low, _ in self.pairs(input_size))
        if self.pad_mode:
            input_size, low = self._padded(input_size), (0,) * len(low)
        return Geometry(
            input_size, output_size, self.kernel_size, self.stride, self.dilation, low, self.groups
        )

    def _padded(self, size: Ints) -> Ints:
        return tuple(n + sum(pair) for n, pair in zip(size, self.pairs(size)))

    def _transposed_range(self, size: Ints) -> tuple[Ints, Ints]:
        if self.padding == "causal":
            pairs = [(0, max(span - stride, 0)) for span, stride in zip(self.spans, self.stride)]
            raise ValueError(
                "conv_transpose has no padding='causal': a causal decoder crops (0, k - stride) from each "
                f"axis, so pass padding={pairs}"
            )
        if isinstance(self.padding, str):
            largest = tuple(n * stride for n, stride in zip(size, self.stride))
            return tuple(n - stride + 1 for n, stride in zip(largest, self.stride)), largest
        axes = zip(size, self.stride, self.spans, self.padding)
        smallest = tuple((n - 1) * stride + span - sum(pair) for n, stride, span, pair in axes)
        return smallest, tuple(n + max(s, d) - 1 for n, s, d in zip(smallest, self.stride, self.dilation))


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


def parse_precision(precision: Any) -> Precisions:
    if precision is None:
        try:
            return parse_precision(jax.config.values["jax_default_matmul_precision"] or "default")
        except ValueError:  # the setting names a dot algorithm, which convolutions do not have
            return parse_precision("default")
    items = precision if isinstance(precision, (tuple, list)) else (precision, precision)
    try:
        first, second = (lax.Precision(item.lower() if isinstance(item, str) else item) for item in items)
    except (TypeError, ValueError):
        raise ValueError(
            f"precision must be None, 'default', 'high', 'highest' or a lax.Precision, got {precision!r}"
        ) from None
    return first, second


def _parse_padding(padding: Any, rank: int) -> Pairs | str:
    if isinstance(padding, str):
        name = _checks.as_choice("padding", padding, ("valid", "same", "same_lower", "causal"))
        return ((0, 0),) * rank if name == "valid" else name
    items = list(padding) if _checks.is_sequence(padding) else [padding]
    if len(items) == 2 * rank and not any(map(_checks.is_sequence, items)):
        flat = [_checks.as_int("padding", item, 0) for item in items]
        if rank > 1:
            raise ValueError(
                f"padding {flat} is ambiguous, expected one (low, high) pair per axis: Paddle's order means "
                f"{list(zip(flat[::2], flat[1::2]))}, "
                f"Caffe2's and ONNX's {list(zip(flat[:rank], flat[rank:]))}"
            )
        items = [flat]
    pairs = [list(item) if _checks.is_sequence(item) else [item, item] for item in items]
    if len(pairs) not in (1, rank) or any(len(pair) != 2 for pair in pairs):
        raise ValueError(
            f"padding must be a name, an int, or one int or (low, high) pair per spatial axis ({rank} here), "
            f"got {padding!r}"
        )
    checked = [(_checks.as_int("padding", low, 0), _checks.as_int("padding", high, 0)) for low, high in pairs]
    return tuple(checked) * (rank // len(checked))


def _require_cells(size: Ints) -> None:
    if 0 in size:
        raise ValueError(f"x must have at least one cell along each spatial axis, got spatial size {size}")
