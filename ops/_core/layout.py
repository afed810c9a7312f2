"""Names for the order of an activation's axes and of a weight's."""

import dataclasses
import re
from typing import Any

import jax.numpy as jnp
from jax import Array

from .checks import Ints

_SPELLED = re.compile(r"NC|N?(C(D?H)?W|(D?H)?WC)")


@dataclasses.dataclass(frozen=True)
class Layout:
    channels_last: bool
    batched: bool

    @classmethod
    def parse(cls, layout: Any, shape: tuple[Any, ...], batched: bool) -> "Layout":
        """`batched` is what to assume when the name does not say."""
        name = layout.upper() if isinstance(layout, str) else ""
        if name in ("CHANNELS_FIRST", "CHANNELS_LAST"):
            return cls(name == "CHANNELS_LAST", batched)
        if not _SPELLED.fullmatch(re.sub("(?<!H)L", "W", name)):
            raise (ValueError if isinstance(layout, str) else TypeError)(
                "layout must be 'channels_first', 'channels_last' or spelled out (NC, NCL, NLC, NCHW, NHWC, "
                f"NCDHW, NDHWC; without the N for one example), got {layout!r}"
            )
        if len(name) != len(shape):
            raise ValueError(f"layout {layout!r} names {len(name)} axes, but x has shape {shape}")
        return cls(name.endswith("C"), name.startswith("N"))

    def channel_axis(self, ndim: int) -> int:
        return ndim - 1 if self.channels_last else int(self.batched)

    def channels(self, shape: tuple[Any, ...]) -> int:
        return shape[self.channel_axis(len(shape))]

    def spatial_size(self, shape: tuple[Any, ...]) -> Ints:
        return shape[self.batched : -1] if self.channels_last else shape[self.batched + 1 :]

    def hint(self, shape: tuple[Any, ...], channels: int) -> str:
        """What to add to an error if the other layout would find `channels` in `shape`."""
        if Layout(not self.channels_last, self.batched).channels(shape) != channels:
            return ""
        other = "first" if self.channels_last else "last"
        return f"; x looks channels-{other}: pass layout='channels_{other}'"

    def to_canonical(self, x: Array) -> Array:
        """To `(N, *spatial, C)`."""
        x = jnp.moveaxis(x, self.channel_axis(x.ndim), -1)
        return x if self.batched else x[None]

    def from_canonical(self, x: Array) -> Array:
        x = x if self.batched else x[0]
        return jnp.moveaxis(x, -1, self.channel_axis(x.ndim))


def spatial_letters(rank: int) -> str:
    return "DHW"[-rank:]


def weight_rank(shape: tuple[Any, ...]) -> int:
    """The number of spatial axes that a weight of this shape stands for."""
    if not 3 <= len(shape) <= 5:
        raise ValueError(f"weight must have two channel axes and 1, 2 or 3 spatial axes, got shape {shape}")
    return len(shape) - 2


def kernel_axes(kernel_layout: Any, rank: int, transposed: bool) -> Ints:
    """The permutation that takes a weight to `(*kernel_size, channels per group, all channels)`."""
    spatial = spatial_letters(rank)
    canonical = spatial + ("OI" if transposed else "IO")
    if kernel_layout is None:
        return (*range(2, rank + 2), 1, 0)
    name = kernel_layout.upper() if isinstance(kernel_layout, str) else ""
    name = name.replace("L", "W") if rank == 1 else name
    if sorted(name) != sorted(canonical):
        raise (ValueError if isinstance(kernel_layout, str) else TypeError)(
            f"kernel_layout must order the letters of a {rank}-D kernel, as 'OI{spatial}' or '{spatial}IO' "
            f"do, got {kernel_layout!r}"
        )
    return tuple(name.index(letter) for letter in canonical)
