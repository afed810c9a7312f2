"""RoI align and the deformable layers, as detectors use them: the forward pass plus every gradient."""

import functools
import importlib.util
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import pytorch
from benchmarks.table import Table
from benchmarks.timing import Compiled, Timed, check, normal, race
from benchmarks.warping import operands, with_gradients
from handgrad import ops

HAS_TORCHVISION = pytorch.AVAILABLE and importlib.util.find_spec("torchvision") is not None


class Use(NamedTuple):
    """Three functions of the arrays, which are channels last. `to_torch` lays them out for the last."""

    arrays: Callable[[], list[np.ndarray]]
    ours: Callable[..., Any]
    stock: Callable[..., Any] | None
    torch: Callable[..., Any] | None
    to_torch: Callable[..., list[np.ndarray]]  # from the cotangent and the arrays


def _bilinear(x: Any, rows: Any, columns: Any) -> Any:
    """Reads `(H, W, C)` by four gathers, with zeros outside."""
    total = 0
    for down, across in itertools.product((0, 1), repeat=2):
        row, column = jnp.floor(rows) + down, jnp.floor(columns) + across
        weight = (1 - (row - rows) * (2 * down - 1)) * (1 - (column - columns) * (2 * across - 1))
        is_inside = (row >= 0) & (row < x.shape[0]) & (column >= 0) & (column < x.shape[1])
        cells = x.at[row.astype(int), column.astype(int)].get(mode="clip", wrap_negative_indices=False)
        total += cells * jnp.where(is_inside, weight, 0)[..., None]
    return total


def _between_pixels(rng: np.random.Generator, places: np.ndarray) -> np.ndarray:
    """Away from the pixels' centres, where the gradient jumps."""
    return np.floor(places) + rng.uniform(0.05, 0.95, places.shape)


def pooling(shape: tuple[int, ...], count: int, ratio: int | None = 2, size: int = 7) -> Use:
    """`count` boxes for each image. Their sides are 7 to 28 pixels, as a feature pyramid assigns them."""

    def arrays() -> list[np.ndarray]:
        rng = np.random.default_rng(0)
        sides = rng.integers(1, 5, (shape[0], count, 2)) * size
        starts = np.floor(rng.random(sides.shape) * (np.array(shape[2:0:-1]) - sides)) + 0.1
        return [normal(*shape), np.concatenate([starts, starts + sides - 0.05], -1).astype(np.float32)]

    def one_box(x: Any, box: Any) -> Any:
        steps = (jnp.arange(size * ratio) + 0.5) / (size * ratio)
        rows, columns = jnp.ix_(*(box[at] - 0.5 + (box[at + 2] - box[at]) * steps for at in (1, 0)))
        is_near = (rows >= -1) & (rows <= shape[1]) & (columns >= -1) & (columns <= shape[2])
        samples = _bilinear(x, rows.clip(0, shape[1] - 1), columns.clip(0, shape[2] - 1)) * is_near[..., None]
        return samples.reshape(size, ratio, size, ratio, -1).mean((1, 3))

    def in_torch(x: Any, boxes: Any) -> Any:
        from torchvision.ops import roi_align

        return roi_align(x, list(boxes.detach()), size, 1, ratio or -1, True)

    return Use(
        arrays,
        functools.partial(ops.roi_align, output_size=size, aligned=True, sampling_ratio=ratio, layout="NHWC"),
        jax.vmap(jax.vmap(one_box, (None, 0))) if ratio else None,
        in_torch if HAS_TORCHVISION else None,
        lambda dy, x, boxes: [*(np.moveaxis(a, -1, 1) for a in (np.concatenate(dy), x)), boxes],
    )


def convolving(shape: tuple[int, ...]) -> Use:
    """A 3x3 layer with a mask, whose offsets are a few pixels."""
    batch, height, width, channels = shape

    def arrays() -> list[np.ndarray]:
        offset = _between_pixels(np.random.default_rng(0), 2 * normal(batch, height, width, 18))
        weight, mask = normal(channels, channels, 3, 3), normal(batch, height, width, 9)
        return [normal(*shape), offset.astype(np.float32), mask, weight]

    def stock(x: Any, offset: Any, mask: Any, weight: Any) -> Any:
        down, across = np.indices((3, 3)).reshape(2, 9) - 1
        rows = jnp.arange(height)[:, None, None] + down + offset[..., ::2]
        columns = jnp.arange(width)[:, None] + across + offset[..., 1::2]
        samples = jax.vmap(_bilinear)(x, rows, columns) * mask[..., None]
        return jnp.einsum("nhwki,oik->nhwo", samples, weight.reshape(channels, channels, 9))

    def in_torch(x: Any, offset: Any, mask: Any, weight: Any) -> Any:
        from torchvision.ops import deform_conv2d

        return deform_conv2d(x, offset, weight, padding=1, mask=mask)

    return Use(
        arrays,
        lambda x, offset, mask, w: ops.deform_conv(x, offset, w, mask=mask, padding=1, layout="NHWC"),
        stock,
        in_torch if HAS_TORCHVISION else None,
        lambda *arrays: [*(np.moveaxis(a, -1, 1) for a in arrays[:-1]), arrays[-1]],
    )


def attending(queries: int, batch: int = 2, finest: tuple[int, int] = (100, 150)) -> Use:
    """Four levels, 8 heads of 32 channels and 4 points. Queries go down the image, and look nearby."""
    sizes = [tuple(math.ceil(n / 2**level) for n in finest) for level in range(4)]

    def arrays() -> list[np.ndarray]:
        rng, pixels = np.random.default_rng(0), np.array(sizes)[:, None, ::-1]
        own = np.stack([rng.random(queries), np.linspace(0, 1, queries)], -1)[:, None, None, None]
        places = _between_pixels(rng, own * pixels + 2 * normal(batch, queries, 8, 4, 4, 2))
        points, weights = ((places + 0.5) / pixels).astype(np.float32), normal(batch, queries, 8, 4, 4)
        return [points, weights, *(normal(batch, *size, 8, 32) for size in sizes)]

    def stock(points: Any, weights: Any, *values: Any) -> Any:
        total, read = 0, jax.vmap(jax.vmap(_bilinear, (2, 1, 1), 1))
        for level, (x, (height, width)) in enumerate(zip(values, sizes)):
            own = points[:, :, :, level]
            samples = read(x, own[..., 1] * height - 0.5, own[..., 0] * width - 0.5)
            total += (samples * weights[:, :, :, level, :, None]).sum(3)
        return total

    def in_torch(points: Any, weights: Any, *values: Any) -> Any:
        """Each head is an example, so no array is transposed while it is timed."""
        total = 0
        for x, grid, gains in zip(values, (2 * points - 1).unbind(2), weights.unbind(2)):
            samples = pytorch.torch.nn.functional.grid_sample(x, grid, align_corners=False)
            total = total + (samples * gains[:, None]).sum(-1)
        return total

    def to_torch(dy: Any, points: Any, weights: Any, *values: Any) -> list[np.ndarray]:
        images = [np.moveaxis(a, (-2, -1), (1, 2)) for a in (dy, *values)]
        arrays = images[0], points.swapaxes(1, 2), weights.swapaxes(1, 2), *images[1:]
        return [np.concatenate(array) for array in arrays]

    return Use(
        arrays,
        lambda points, weights, *values: ops.deformable_attention(values, points, weights),
        stock,
        in_torch,
        to_torch,
    )


USES = {
    "roi_align, 512 boxes": pooling((2, 100, 136, 256), 256),
    "deform_conv, 128 channels": convolving((2, 64, 64, 128)),
    "deformable_attention, 2 x 20,000 queries": attending(20_000),
}
ADAPTIVE = {
    f"adaptive roi_align, 512 boxes of {height}x{width}": pooling((2, height, width, 256), 256, None)
    for height, width in ((50, 68), (100, 136))
}
TENFOLD = {
    "512 boxes, then 5,120": [pooling((2, 50, 68, 256), count) for count in (256, 2560)],
    "2,000 queries, then 20,000": [attending(queries) for queries in (2_000, 20_000)],
}


def _step(function: Callable[..., Any]) -> Callable[..., Any]:
    return functools.partial(with_gradients, function)


def _torch_step(use: Use, arrays: list[np.ndarray], last: bool) -> Timed:
    dy, *leaves = (
        pytorch.tensor(a, last and a.ndim == 4 and a.shape[1] >= 32) for a in use.to_torch(*arrays)
    )

    def run() -> Any:
        y = use.torch(*leaves)
        return y.detach(), *pytorch.torch.autograd.grad(y, leaves, dy, allow_unused=True)

    return run


def against_rivals(uses: dict[str, Use] = USES | ADAPTIVE) -> None:
    columns = ["handgrad ms", "scratch MB", "PyTorch ms", "handgrad / PyTorch"]
    table = Table("Detection in float32: forward plus every gradient", columns)
    for name, use in uses.items():
        arrays = operands(use)
        ours = Compiled(_step(use.ours), *arrays)
        rivals = pytorch.in_both_formats(functools.partial(_torch_step, use, arrays)) if use.torch else {}
        for rival in list(rivals.values())[:1]:
            pairs = zip(
                use.to_torch(*map(np.asarray, ours())), rival()
            )  # torchvision's boxes have no gradient
            check(name, *zip(*((mine, theirs.cpu()) for mine, theirs in pairs if theirs is not None)), 1e-3)
        times = race({"ours": ours, **rivals})
        theirs = pytorch.best(times)
        table.add(name, times["ours"], ours.scratch_bytes / 1e6, theirs, times["ours"] / theirs)


def growth() -> None:
    table = Table("Ten times the work", ["time, large / small", "scratch, large / small"])
    for name, uses in TENFOLD.items():
        small, large = (Compiled(_step(use.ours), *operands(use)) for use in uses)
        times = race({"small": small, "large": large})
        table.add(name, times["large"] / times["small"], large.scratch_bytes / small.scratch_bytes)


def chip_rows(small: bool) -> Iterator[tuple[str, Callable[[], list[float]]]]:
    """Our time, that of the faster stock program, and their ratio."""

    def times(name: str, use: Use) -> list[float]:
        ways, arrays = (
            {"ours": use.ours, "stock": use.stock, "saving": jax.checkpoint(use.stock)},
            operands(use),
        )
        programs = {way: Compiled(_step(function), *arrays) for way, function in ways.items()}
        check(name, programs["ours"](), programs["stock"](), 2e-2)
        ours, *stock = race(programs).values()
        return [ours, min(stock), ours / min(stock)]

    for name, use in ({"tiny roi_align": pooling((1, 30, 30, 2), 2)} if small else USES).items():
        yield name, functools.partial(times, name, use)


def compiled(counts_of: Callable[..., Any]) -> Iterator[tuple[str, Any, list[Any]]]:
    """Each use's name, its counts, and stock JAX's without and with a checkpoint."""
    for name, use in USES.items():
        ways, arrays = (use.ours, use.stock, jax.checkpoint(use.stock)), operands(use)
        ours, *stock = (counts_of(_step(way), *arrays) for way in ways)
        yield name, ours, stock


def guards(counts_of: Callable[..., Any]) -> Iterator[tuple[str, float, float]]:
    """Each figure's name, its value and its limit. The rival is the better stock program for that figure."""
    for name, ours, stock in compiled(counts_of):
        for title, field in (("time", "microseconds"), ("scratch", "scratch_megabytes")):
            best = min(getattr(counts, field) for counts in stock)
            yield f"{name}, {title} over stock JAX's", getattr(ours, field) / best, 1
        yield f"{name}, loops and branches", ours.loops + ours.branches, 0
