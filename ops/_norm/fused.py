"""A convolution and its batch norm in one call."""

from collections.abc import Hashable, Sequence
from typing import Any

from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from .._conv.api import conv
from .._core import checks
from .._core.checks import IntsLike
from .._core.halo import SplitLike
from .._core.layout import Layout, spatial_letters
from .._core.window import PaddingLike
from .batch import BatchNormStats, sync_batch_norm


def conv_batch_norm(
    x: ArrayLike,
    weight: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    stats: BatchNormStats | None = None,
    *,
    training: bool,
    axis_name: Hashable | Sequence[Hashable] | None = None,
    axis_index_groups: Sequence[Sequence[int]] | None = None,
    decay: ArrayLike = 0.9,
    eps: ArrayLike = 1e-5,
    unbiased: bool = False,
    mask: ArrayLike | None = None,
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
) -> tuple[Array, BatchNormStats | None]:
    """`conv` followed by `sync_batch_norm`.

    Args:
        x: `(N, Cin, *size)`, or `(N, *size, Cin)` with channels last.
        weight: `(Cout, Cin / groups, *kernel)`. There is no convolution bias: the norm would remove it.
        scale, bias: The norm's, `(Cout,)`.
        mask: Marks the real elements of the convolution's output.
        stats, training, axis_name, axis_index_groups, decay, eps, unbiased: As for `sync_batch_norm`.
        stride, padding, dilation, groups, padding_mode, layout, kernel_layout, dtype, precision: `conv`'s.
        split_over: `conv`'s. For a mapped axis, name it in `axis_name` too.

    Returns:
        `y`, with the convolution's shape and dtype, and the running statistics (`None` for `None`).

    Example:
        >>> x, weight = jnp.ones((8, 16, 14, 14)), jnp.ones((64, 16, 1, 1))
        >>> stats = ops.BatchNormStats.init(64)
        >>> y, stats = ops.conv_batch_norm(x, weight, stats=stats, training=True, decay=0.5)
        >>> y.shape, stats.mean[0].item()
        ((8, 64, 14, 14), 8.0)
    """
    x, weight = checks.as_array("x", x), checks.as_array("weight", weight)
    sliding: dict[str, Any] = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    layouts: dict[str, Any] = {"layout": layout, "kernel_layout": kernel_layout, "split_over": split_over}
    z = conv(x, weight, **sliding, **layouts, padding_mode=padding_mode, dtype=dtype, precision=precision)
    rank, order = weight.ndim - 2, Layout.parse(layout, x.shape, batched=x.ndim == weight.ndim)
    if not order.batched:  # which the norm cannot tell from the axes
        layout = spatial_letters(rank) + "C" if order.channels_last else "C" + spatial_letters(rank)
    pooling: dict[str, Any] = {"axis_name": axis_name, "axis_index_groups": axis_index_groups}
    running: dict[str, Any] = {"training": training, "decay": decay, "unbiased": unbiased}
    return sync_batch_norm(z, scale, bias, stats, **pooling, **running, eps=eps, mask=mask, layout=layout)
