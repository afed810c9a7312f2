"""Every method, on drawn samplings of every kind, unfoldings and unpoolings, against the reference."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import reference
from every_method import assert_within, each_way, log_uniform, whole_numbers
from handgrad import ops

# The rank, the method, and the ranges of the channels, the image's size and the grid's.
# Neighbours take the three padding modes in turn, so every seed gives each mode to both filters.
SAMPLINGS = {
    "wide features": (2, "linear", (64, 300), (8, 30), (10, 30)),
    "many points": (2, "linear", (1, 4), (8, 20), (70, 110)),
    "volume": (3, "linear", (1, 4), (2, 10), (4, 12)),
    "tiny images": (2, "cubic", (1, 9), (1, 4), (5, 12)),
    "signal": (1, "cubic", (1, 40), (100, 900), (100, 900)),
    "picture": (2, "cubic", (1, 4), (8, 20), (5, 12)),
    "labels": (3, "nearest", (1, 9), (1, 12), (4, 12)),
}
# The rank, and the ranges of the channels, the size, the window, the stride and the dilation.
WINDOWS = {
    "image": (2, (8, 40), (10, 40), (2, 4), (1, 2), (1, 2)),
    "sparse": (2, (1, 7), (20, 40), (1, 5), (2, 7), (1, 4)),
    "volume": (3, (1, 6), (6, 12), (1, 3), (1, 3), (1, 2)),
    "frames": (1, (1, 3), (3000, 6000), (100, 400), (3, 100), (1, 3)),
}


def check(function, arrays, dy, expected, rounding, message, forcing=True):
    """The value and the gradients, and the forward derivative by its product with dy."""

    def run(dy, *arrays):
        y, pullback = jax.vjp(function, *arrays)
        return y, *pullback(dy), jax.jvp(function, arrays, arrays)[1]

    for way, program in each_way(run, dy, *arrays, platforms=["cpu", "gpu"], forcing=forcing):
        *found, pushed = program(dy, *arrays)
        for array, wanted in zip(found, expected, strict=True):
            assert_within(array, wanted, rounding * np.abs(wanted).max(initial=1), f"{message}, {way}")
        pushed, paired = np.asarray(pushed, float), sum(map(np.vdot, expected[1:], arrays))
        assert_within(
            np.vdot(pushed, dy), paired, 10 * rounding * np.linalg.norm(pushed), f"{message}, {way}"
        )


@pytest.mark.drawn
@pytest.mark.parametrize("name", SAMPLINGS)
def test_grid_sample(name, number, rng, request):
    rank, method, channels, *ranges = SAMPLINGS[name]
    (size, out), batch = (log_uniform(rng, *each, rank) for each in ranges), log_uniform(rng, 2, 3)
    turn = list(SAMPLINGS).index(name) + number + request.config.option.seed
    options = {"method": method, "padding_mode": ["zeros", "border", "reflection"][turn % 3]}
    options |= dict(zip(("align_corners", "normalised"), (rng.random(2) < [0.5, 0.7]).tolist()))
    # Float32 holds these places exactly, and some lie on a cell, a border or a mirror.
    grid = rng.integers(-40, 41, (batch, *out, rank)) * rng.choice([1 / 32, 1 / 8], (batch, *out, rank))
    grid = grid if options["normalised"] else (grid + 1) * size[::-1] / 2
    x = whole_numbers(rng, (batch, log_uniform(rng, *channels), *size))
    dy = whole_numbers(rng, (*x.shape[:2], *out))
    dy += rng.integers(2) * np.sign(reference.grid_sample(x, grid, dy, **options)[0])
    dtype, rounding = [("float32", 5e-6), ("bfloat16", 2**-7)][int(rng.random() < 0.25)]
    arrays, sample = (
        [x.astype(jnp.dtype(dtype)), grid.astype("float32")],
        functools.partial(ops.grid_sample, **options),
    )
    expected = reference.grid_sample(x, grid, dy, **options)
    check(
        sample,
        arrays,
        dy.astype(arrays[0].dtype),
        expected,
        rounding,
        f"{x.shape}, {out}, {options}, {dtype}",
    )


@pytest.mark.drawn
@pytest.mark.parametrize("name", WINDOWS)
def test_unfold_and_fold(name, number, rng):
    rank, channels, *ranges = WINDOWS[name]
    size, window, stride, dilation = (log_uniform(rng, *each, rank) for each in ranges)
    options = {"stride": stride, "padding": rng.integers(0, 6, (rank, 2)).tolist(), "dilation": dilation}
    unfold = functools.partial(ops.unfold, window=window, **options)
    x = whole_numbers(rng, (log_uniform(rng, 1, 3), log_uniform(rng, *channels), *size)).astype("float32")
    dy = whole_numbers(rng, jax.eval_shape(unfold, x).shape).astype("float32")
    expected, message = reference.unfold(x, dy, window, **options), f"{x.shape}, {window}, {options}"
    check(unfold, [x], dy, expected, 0, message)
    check(lambda patches: ops.fold(patches, size, window, **options), [dy], x, expected[::-1], 0, message)


@pytest.mark.drawn
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_indices_and_max_unpool(rank, number, rng):
    """Mostly ties, in windows that overlap, so that indices repeat."""
    size, (window, stride) = (
        log_uniform(rng, 6, [300, 40, 10][rank - 1], rank),
        rng.integers(1, [6, 3]).tolist(),
    )
    x, dx = whole_numbers(rng, (2, 2, log_uniform(rng, 1, 20), *size)).astype("float32")
    if rng.integers(3):
        pool = functools.partial(ops.max_pool, window=window, stride=stride, padding=window // 2)
        windows = [reference.sliding_cells(n, window, stride, [window // 2] * 2) for n in size]
    else:
        pool = functools.partial(ops.adaptive_max_pool, output_size=window)
        windows = [reference.adaptive_cells(n, window) for n in size]
    # Less a fraction of its number, each cell is distinct, and the first of a tie is the largest.
    cells, ones = np.prod(size), np.ones((*x.shape[:2], *map(len, windows)))
    ranked = reference.pool(x * cells - np.arange(cells).reshape(size), ones, windows, "max")[0]
    y, indices = np.ceil(ranked / cells), (-ranked % cells).astype("int32")

    def run(x, dx):
        y, indices = pool(x, return_indices=True)
        placed, pullback = jax.vjp(lambda y: ops.max_unpool(y, indices, size), y)
        return y, indices, placed, *pullback(dx)

    for way, program in each_way(run, x, dx, platforms=["cpu", "gpu"]):
        for found, wanted in zip(program(x, dx), (y, indices, *reference.max_unpool(y, indices, dx))):
            np.testing.assert_array_equal(found, wanted, way)


def check_against(oracle, function, arrays, places, rng, message, forcing=True):
    """Half the cotangents follow the result. The arrays whose numbers are in `places` stay in float32."""
    dy = whole_numbers(rng, jax.eval_shape(function, *arrays).shape)
    dy += rng.integers(2) * np.sign(oracle(*arrays, dy)[0])
    dtype, rounding = [("float32", 1e-5), ("bfloat16", 2**-6)][int(rng.random() < 0.25)]
    narrow = [a.astype(jnp.dtype("float32" if n in places else dtype)) for n, a in enumerate(arrays)]
    shapes = [array.shape for array in arrays]
    check(
        function,
        narrow,
        dy.astype(jnp.dtype(dtype)),
        oracle(*arrays, dy),
        rounding,
        f"{shapes}, {message}, {dtype}",
        forcing,
    )


@pytest.mark.drawn
@pytest.mark.parametrize("name", ["wide", "narrow", "adaptive"])
def test_roi_align(name, number, rng):
    """Boxes are empty, reversed, outside or huge, and many samples lie on a pixel or on the margin."""
    channels, count, size = (
        (256, rng.integers(20, 40), [7, 7])
        if name == "wide"
        else (log_uniform(rng, 1, 9), 30, log_uniform(rng, 1, 7, 2))
    )
    x = whole_numbers(
        rng, (log_uniform(rng, 2, 3), channels, *log_uniform(rng, 1 + 19 * (name == "wide"), 40, 2))
    )
    options = {"aligned": bool(rng.integers(2)), "spatial_scale": float(rng.choice([1, 1 / 4]))}
    options["sampling_ratio"] = {"wide": 2, "narrow": log_uniform(rng, 1, 4), "adaptive": None}[name]
    starts = np.round(rng.uniform(-0.5, 1.2, (len(x), count, 2)) * x.shape[:1:-1] * 2) / 2
    lengths = rng.choice([-1, 0, 0.125, 0.5, 1, 2, 3, 4, 9], starts.shape) * size[::-1]
    boxes = np.concatenate([starts, starts + lengths], -1) / options["spatial_scale"]
    pool = functools.partial(ops.roi_align, output_size=size, **options)
    check_against(functools.partial(reference.roi_align, **options), pool, [x, boxes], [1], rng, options)


@pytest.mark.drawn
@pytest.mark.parametrize(("rank", "width"), [(1, 3), (2, 2), (2, 64), (3, 1)])
def test_deform_conv(rank, width, number, rng):
    """A third of the offsets are zero, as at the start of training."""
    groups, sets = (1, 1) if width > 9 else rng.integers(1, 4, 2).tolist()
    size = log_uniform(rng, *[(20, 200), (24, 32), (5, 8)][rank - 1], rank)
    kernel, stride, dilation = (
        [[3, 3], [1, 1], [1, 1]] if width > 9 else rng.integers(1, [[4], [3], [3]], (3, rank)).tolist()
    )
    options = {
        "stride": stride,
        "padding": rng.integers(0, 3, (rank, 2)).tolist(),
        "dilation": dilation,
        "groups": groups,
    }
    x = whole_numbers(rng, (2, groups * sets * width, *size))
    w, bias = (whole_numbers(rng, shape) for shape in ((groups * 4, sets * width, *kernel), groups * 4))
    out = jax.eval_shape(functools.partial(ops.conv, **options), x, w).shape[2:]
    mask = whole_numbers(rng, (2, sets * np.prod(kernel), *out)) / 2
    shape = 2, rank * mask.shape[1], *out
    offset = rng.integers(-12, 13, shape) * rng.choice([0, 1 / 4, 1], shape)
    check_against(
        functools.partial(reference.deform_conv, **options),
        lambda *arrays: ops.deform_conv(*arrays[:4], mask=arrays[4], **options),
        [x, offset, w, bias, mask],
        [1],
        rng,
        options,
        forcing=False,  # which would go through every method of the convolution
    )


@pytest.mark.drawn
@pytest.mark.parametrize("name", ["decoder", "odd"])
def test_deformable_attention(name, number, rng):
    queries, heads, levels, count, channels = (
        (901, 8, 2, 4, 32) if name == "decoder" else log_uniform(rng, 1, 5, 5)
    )
    values = [whole_numbers(rng, (2, *log_uniform(rng, 1, 40, 2), heads, channels)) for _ in range(levels)]
    weights = whole_numbers(rng, (2, queries, heads, levels, count)) / 4
    points = rng.integers(-16, 81, (*weights.shape, 2)) / 64
    check_against(
        reference.deformable_attention,
        lambda points, weights, *values: ops.deformable_attention(values, points, weights),
        [points, weights, *values],
        [0],
        rng,
        name,
    )


@pytest.mark.drawn
def test_windows_that_tile_the_image(number, rng):
    factors = log_uniform(rng, 1, 4, rng.integers(1, 4))
    shape = 2, log_uniform(rng, 1, 9) * np.prod(factors), *log_uniform(rng, 1, 12, len(factors))
    x, dx = whole_numbers(rng, (2, *shape))
    y, dy = (reference.pixel_shuffle(array, factors) for array in (x, dx))
    options = {"window": factors, "stride": factors}
    check(
        functools.partial(ops.fold, output_size=y.shape[2:], **options),
        [x],
        dy,
        [y, dx],
        0,
        f"{shape}, {factors}",
    )
    check(functools.partial(ops.unfold, **options), [y], dx, [x, dy], 0, f"{shape}, {factors}")
    for move, layout in ((np.asarray, "channels_first"), (lambda a: np.moveaxis(a, 1, -1), "channels_last")):
        np.testing.assert_array_equal(ops.pixel_shuffle(move(x), factors, layout=layout), move(y))
        np.testing.assert_array_equal(ops.pixel_unshuffle(move(y), factors, layout=layout), move(x))
