"""Each CPU method against the reference, with tiles so small that every loop takes several steps."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import reference
from benchmarks.layers import Layer, listed_layers, slow_on_cpu_layers
from handgrad import ops
from handgrad.ops._conv import cpu
from handgrad.ops._conv.cpu import (
    abreast,
    bands,
    blocks,
    crossed,
    depthwise,
    direct,
    lanes,
    overlaps,
    pairs,
    patches,
    phases,
    pointwise,
    tiles,
    winograd,
)
from handgrad.ops._conv.geometry import Map
from support import assert_close, lowered, normal, random_conv, value_and_grads

F, X, W = Map
# A method, the maps that it computes, and what a layer needs for it.
METHODS = [
    (pointwise, [F, X, W], {"groups": 1, "kernel": 1, "stride": 1, "padding": 0}),
    (patches, [F, X, W], {"groups": 1}),
    (patches, [F, W], {"groups": 1, "channels": (5, 2)}),  # too many for runs
    (crossed, [W], {"groups": 1, "stride": 1}),
    (abreast, [F], {"groups": 1}),
    (direct, [F], {"groups": 1, "channels": (3, 24)}),  # which gets a fourth input
    (phases, [X], {"groups": 1, "dilation": 1}),
    (winograd, [F, X, W], {"groups": 1}),
    (depthwise, [F, X, W], {"groups": 3, "channels": (1, 1)}),
    (blocks, [F, X, W], {"groups": 5}),
    (bands, [F, X, W], {"groups": 1}),
    (overlaps, [F, W], {"groups": 1, "stride": 1}),
    (pairs, [F, X, W], {"groups": 3}),
    (lanes, [F], {"groups": 9}),
]


@pytest.fixture
def small_tiles(monkeypatch):
    constants = [
        (tiles, "TILE_ELEMENTS", 60),
        (patches, "MIN_TILE_ROWS", 4),
        (abreast, "MIN_WIDTH", 12),
        (abreast, "MIN_ROW_PRODUCTS", 1),
        (abreast, "MIN_HEIGHT", 2),
        (winograd, "MIN_TILE_BLOCKS", 2),
        (depthwise, "FUSED_TAPS", 2),
        (depthwise, "PARTIAL_SUMS", 60),
        (blocks, "NARROW_SIDE", 6),
        (lanes, "TILE_ELEMENTS", 60),
        (bands, "BLOCK_CHANNELS", 12),
    ]
    for constant in constants:
        monkeypatch.setattr(*constant)
    jax.clear_caches()
    yield
    jax.clear_caches()


def name_of(method):
    return method.__name__.rpartition(".")[2]


@pytest.mark.usefixtures("x64", "small_tiles")
@pytest.mark.parametrize(("method", "maps", "needs"), METHODS, ids=[name_of(row[0]) for row in METHODS])
def test_a_method_matches_the_reference(method, maps, needs, monkeypatch):
    choose, used = cpu.choose, set()

    def force(problem, *sizes):
        is_in_blocks = lax.Precision.HIGHEST in problem.precision  # what `bands` leaves
        if problem.map not in maps or problem.geometry.groups != needs["groups"] or is_in_blocks:
            return choose(problem, *sizes)
        used.add(problem.map)
        return method

    monkeypatch.setattr(cpu, "choose", force)
    for seed in range(100, 102 if method in (bands, overlaps, pairs, lanes) else 108):
        case = random_conv(seed, **needs)
        y = reference.conv(case.x, case.w, **case.options)
        (dy,) = normal(seed + 1, y.shape)
        found = value_and_grads(functools.partial(ops.conv, **case.options), (case.x, case.w), dy)
        assert_close(found, (y, reference.conv_grads(case.x, case.w, dy, **case.options)))
    assert used == set(maps)


def test_real_layers_reach_every_method(monkeypatch):
    choose, used = cpu.choose, set()
    monkeypatch.setattr(cpu, "choose", lambda *problem: used.add(method := choose(*problem)) or method)
    jax.clear_caches()
    rare = [
        layer for layer in slow_on_cpu_layers() if layer.name in ("audio_stereo", "atrous_24", "groups_of_2")
    ]
    for layer in [*listed_layers(), *rare, Layer("narrow 3-D", 1, 8, 8, (16, 16, 16), 3)]:
        operator = functools.partial(ops.conv_transpose if layer.transposed else ops.conv, **layer.options)
        shapes = (layer.batch, layer.in_channels, *layer.size), layer.weight_shape
        gradients = jax.value_and_grad(lambda x, w, operator=operator: operator(x, w).sum(), (0, 1))
        lowered(gradients, *(jax.ShapeDtypeStruct(shape, "float32") for shape in shapes))
    assert used >= {method for method, _, _ in METHODS}


@pytest.mark.parametrize(("precision", "tolerance"), [(None, 1e-4), ("highest", 1e-5)])
@pytest.mark.parametrize(
    ("size", "kernel", "stride", "mean"),
    [((12, 12), 3, 1, 0), ((12, 12), 3, 1, 3), ((16, 16), 4, 2, 3), ((96,), 7, 1, 3)],
)
def test_float32_accuracy_of_a_wide_layer(precision, tolerance, size, kernel, stride, mean):
    rank, output_size = len(size), [n // stride for n in size]
    shapes = (32, 128, *size), (192, 128, *[kernel] * rank), (32, 192, *output_size)
    x, w, dy = normal(0, *shapes, dtype="float32")
    x, padding = x + mean, [((kernel - 1) // 2,) * 2] * rank
    options = {"stride": [stride] * rank, "padding": padding, "dilation": [1] * rank, "groups": 1}
    exact = [array.astype(float) for array in (x, w, dy)]
    expected = reference.conv(*exact[:2], **options), reference.conv_grads(*exact, **options)
    found = value_and_grads(functools.partial(ops.conv, precision=precision, **options), (x, w), dy)
    assert_close(found, expected, tolerance)


@pytest.mark.parametrize(("size", "kernel", "stride"), [(4, 3, 1), (8, 4, 2)])
def test_few_cells_take_small_blocks(size, kernel, stride):
    options = {"stride": [stride] * 2, "padding": [(1, 1)] * 2, "dilation": [1] * 2, "groups": 1}
    x, w, dy = normal(0, (40, 96, size, size), (256, 96, kernel, kernel), (40, 256, 4, 4), dtype="float32")
    function = functools.partial(value_and_grads, functools.partial(ops.conv, **options))
    assert "x160x256xf32" in lowered(function, (x, w), dy)  # four blocks to an image
    exact = [array.astype(float) for array in (x, w, dy)]
    expected = reference.conv(*exact[:2], **options), reference.conv_grads(*exact, **options)
    assert_close(function((x, w), dy), expected, 1e-5)


@pytest.mark.parametrize("operator", [ops.conv, ops.conv_transpose])
def test_an_exported_step_keeps_a_nan_cotangent_to_its_channel(operator):
    """The CPU's barriers must survive an export, and the one that waits for dy must not take its value."""
    x, w, dy = normal(0, (2, 4, 5, 5), (4, 4, 3, 3), (2, 4, 5, 5), dtype="float32")
    step = jax.jit(functools.partial(value_and_grads, functools.partial(operator, padding=1)))
    exported = jax.export.deserialize(jax.export.export(step)((x, w), dy).serialize())
    expected = np.array(step((x, w), dy)[1][1])
    dy[0, 0, 0, 0] = np.nan
    found, axis = exported.call((x, w), dy)[1][1], int(operator is ops.conv_transpose)
    assert np.isnan(found.take(0, axis)).any()
    np.testing.assert_array_equal(np.delete(found, 0, axis), np.delete(expected, 0, axis))


@pytest.mark.parametrize("channels", [1, 2, 3])
@pytest.mark.parametrize("operator", [ops.conv, ops.conv_transpose])
def test_nan_stays_in_its_example_and_its_group(operator, channels):
    x, w = normal(0, (2, 4 * channels, 6, 6), (4 * channels, channels, 3, 3), dtype="float32")
    function = functools.partial(operator, groups=4, stride=2, padding=1)
    clean = np.array(function(x, w))
    x[0, :channels] = np.nan
    clean[0, :channels] = np.nan
    np.testing.assert_allclose(function(x, w), clean, atol=1e-5)


@pytest.mark.parametrize(("precision", "spreads"), [(None, True), ("highest", False)])
def test_only_the_default_precision_lets_nan_leave_its_window(precision, spreads):
    x, w = normal(0, (8, 128, 16, 16), (128, 128, 3, 3), dtype="float32")
    x[0, 0, 5, 5] = np.nan
    reached = np.isnan(ops.conv(x, w, padding=1, precision=precision)).any(1)
    assert reached[0, 4:7, 4:7].all() and not reached[1:].any()
    assert (reached.sum() > 9) == spreads


def test_a_long_filter_keeps_each_cell_to_its_windows():
    x, w, dy = normal(0, (2, 3, 150), (3, 1, 21), (2, 3, 75), dtype="float32")
    options = {"stride": [2], "padding": [(20, 0)], "dilation": [1], "groups": 3}
    run = jax.jit(lambda x, dy: value_and_grads(functools.partial(ops.conv, **options), (x, w), dy))
    y, (dx, dw) = run(x, dy)
    assert_close(
        (y, (dx, dw)), (reference.conv(x, w, **options), reference.conv_grads(x, w, dy, **options)), 1e-5
    )

    x[0, 1, 70], dy[1, 1, 40] = np.nan, np.inf
    reached_y, reached_dx = np.zeros(y.shape, bool), np.zeros(dx.shape, bool)
    reached_y[0, 1, 35:46] = reached_dx[1, 1, 60:81] = True
    found_y, (found_dx, _) = run(x, dy)
    for found, clean, reached in (found_y, y, reached_y), (found_dx, dx, reached_dx):
        np.testing.assert_array_equal(np.isfinite(found), ~reached)
        np.testing.assert_array_equal(found[~reached], clean[~reached])


@pytest.mark.parametrize(("size", "padding"), [((7, 9), (8, 8)), ((1, 1), (7, 10))])
def test_a_dilation_wider_than_the_image(size, padding):
    options = {"stride": [1, 1], "padding": [padding] * 2, "dilation": [8, 8], "groups": 1}
    x, w = normal(0, (2, 5, *size), (6, 5, 3, 3), dtype="float32")
    y = reference.conv(x, w, **options)
    (dy,) = normal(1, y.shape, dtype="float32")
    found = value_and_grads(functools.partial(ops.conv, **options), (x, w), dy)
    assert_close(found, (y, reference.conv_grads(x, w, dy, **options)), 1e-5)


# Each row keeps to one method: at the default precision, a dense 3x3 and a dense 21x21 both take Winograd's.
@pytest.mark.parametrize(("groups", "precision", "few"), [(1, "highest", 7), (1, None, 3), (64, None, 7)])
def test_a_program_grows_with_neither_the_batch_nor_the_taps(groups, precision, few):
    def length(batch, taps):
        options = {"groups": groups, "padding": "same", "precision": precision}
        gradients = jax.value_and_grad(lambda x, w: ops.conv(x, w, **options).sum(), (0, 1))
        shapes = (batch, 64, 32, 32), (64, 64 // groups, taps, taps)
        return lowered(gradients, *(jax.ShapeDtypeStruct(shape, "float32") for shape in shapes)).count("\n")

    assert max(length(640, few), length(64, 21)) < 1.25 * length(64, few)


def test_pmap_and_higher_orders_stay_on_the_tuned_kernels():
    def penalty(x, w):
        return (jax.grad(lambda x: jnp.sin(ops.conv(x, w, groups=4)).sum())(x) ** 2).sum()

    program = jax.pmap(jax.grad(penalty, 1)).lower(*normal(0, (4, 2, 4, 5, 5), (4, 4, 1, 3, 3))).as_text()
    assert "gather" in program and "stablehlo.convolution" not in program


@pytest.mark.parametrize(
    ("layers", "activation", "images"), [(3, jax.nn.identity, 6.5), (6, jax.nn.relu, 9.5)]
)
def test_the_barriers_keep_scratch_memory_small(layers, activation, images):
    """Each layer keeps one image. Without `xla.afresh` it keeps two, and more without the other barriers."""

    def stack(x, w):
        for _ in range(layers):
            x = ops.conv(x, w, padding=1, layout="NHWC", kernel_layout="HWIO")
            x = activation(ops.batch_norm(x, training=True, layout="NHWC")[0])
        return x

    x, w = (jax.ShapeDtypeStruct(shape, "float32") for shape in ((16, 32, 32, 64), (3, 3, 64, 64)))
    program = jax.jit(functools.partial(value_and_grads, stack)).lower((x, w), x).compile()
    assert program.memory_analysis().temp_size_in_bytes < images * 4 * x.size


@pytest.mark.parametrize(("groups", "channels"), [(13, 8), (17, 4), (21, 4), (25, 8)])
def test_every_group_is_computed_where_blocks_do_not_divide_them(groups, channels):
    options = {"stride": [1, 1], "padding": [(1, 1)] * 2, "dilation": [1, 1], "groups": groups}
    image = (2, groups * channels, 6, 6)
    x, w, dy = normal(0, image, (groups * channels, channels, 3, 3), image, dtype="float32")
    found = value_and_grads(functools.partial(ops.conv, **options), (x, w), dy)
    assert_close(found, (reference.conv(x, w, **options), reference.conv_grads(x, w, dy, **options)), 1e-5)
