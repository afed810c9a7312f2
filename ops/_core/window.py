"""How a window slides over an image: the options that convolution and pooling share."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax

from . import checks
from .checks import Ints

PaddingLike = str | int | Sequence[int | Sequence[int]]
Pairs = tuple[tuple[int, int], ...]


def span(kernel: int, dilation: int) -> int:
    """The number of input cells from a kernel's first tap to its last."""
    return dilation * (kernel - 1) + 1


@dataclasses.dataclass(frozen=True)
class Window:
    """How a kernel moves over an image whose size is not known yet."""

    kernel_size: Ints
    stride: Ints
    dilation: Ints
    padding: Pairs | str

    @classmethod
    def parse(cls, kernel_size: Ints, stride: Any, dilation: Any, padding: Any) -> "Window":
        rank = len(kernel_size)
        return cls(
            kernel_size,
            checks.per_axis("stride", stride, rank, 1),
            checks.per_axis("dilation", dilation, rank, 1),
            _parse_padding(padding, rank),
        )

    @property
    def spans(self) -> Ints:
        return tuple(map(span, self.kernel_size, self.dilation))

    def pairs(self, size: Ints) -> Pairs:
        """The cells that are added before and after each axis of an input of this size."""
        if not isinstance(self.padding, str):
            return self.padding
        if self.padding == "causal":
            return tuple((span - 1, 0) for span in self.spans)
        totals = [
            jax.core.max_dim(span - 1 - (n - 1) % stride, 0)
            for n, stride, span in zip(size, self.stride, self.spans)
        ]
        lows = [(total + (self.padding == "same_lower")) // 2 for total in totals]
        return tuple((low, total - low) for low, total in zip(lows, totals))

    def output_size(self, size: Ints, name: str) -> Ints:
        """How many whole windows fit. An error calls the kernel `name`."""
        require_cells(size)
        padded = self.padded(size)
        if any(checks.are_known(n) and n < span for n, span in zip(padded, self.spans)):
            raise ValueError(
                f"{name} {self.kernel_size} spans {self.spans} cells at dilation {self.dilation}, "
                f"but x's spatial size {size} is only {padded} with padding: pad more, or check layout"
            )
        return tuple(
            jax.core.max_dim((n - span) // stride + 1, 0)
            for n, span, stride in zip(padded, self.spans, self.stride)
        )

    def padded(self, size: Ints) -> Ints:
        return tuple(n + sum(pair) for n, pair in zip(size, self.pairs(size)))


def _parse_padding(padding: Any, rank: int) -> Pairs | str:
    if isinstance(padding, str):
        name = checks.as_choice("padding", padding, ("valid", "same", "same_lower", "causal"))
        return ((0, 0),) * rank if name == "valid" else name
    items = list(padding) if checks.is_sequence(padding) else [padding]
    if len(items) == 2 * rank and not any(map(checks.is_sequence, items)):
        flat = [checks.as_int("padding", item, 0) for item in items]
        if rank > 1:
            raise ValueError(
                f"padding {flat} is ambiguous, expected one (low, high) pair per axis: Paddle's order means "
                f"{list(zip(flat[::2], flat[1::2]))}, "
                f"Caffe2's and ONNX's {list(zip(flat[:rank], flat[rank:]))}"
            )
        items = [flat]
    pairs = [list(item) if checks.is_sequence(item) else [item, item] for item in items]
    if len(pairs) not in (1, rank) or any(len(pair) != 2 for pair in pairs):
        raise ValueError(
            f"padding must be a name, an int, or one int or (low, high) pair per spatial axis ({rank} here), "
            f"got {padding!r}"
        )
    checked = [(checks.as_int("padding", low, 0), checks.as_int("padding", high, 0)) for low, high in pairs]
    return tuple(checked) * (rank // len(checked))


def require_cells(size: Ints) -> None:
    if 0 in size:
        raise ValueError(f"x must have at least one cell along each spatial axis, got spatial size {size}")
