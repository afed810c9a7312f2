"""What RoI align, the deformable layers and the shuffles promise beyond their ordinary values."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import reference
from handgrad import ops
from handgrad.ops._core.choice import Choice, use
from support import assert_close, lowered, normal, value_and_grads

each_ratio = pytest.mark.parametrize("ratio", [2, None])


def pooling(ratio, size=2, **options):
    return functools.partial(ops.roi_align, output_size=size, aligned=True, sampling_ratio=ratio, **options)


def attention(points, weights, *values):
    return ops.deformable_attention(values, points, weights)


def deformed(x, offset, w, bias, mask, **options):
    return ops.deform_conv(x, offset, w, bias, mask=mask, **{"padding": 1} | options)


def uses(batch=2, count=3, channels=4):
    """Each operator, and the shapes of its arrays for `count` boxes, queries or rows."""
    image, layer = (batch, channels, 5, 6), [(batch, n, count, 6) for n in (channels, 36, 18)]
    return {
        "roi_align": (pooling(2), [image, (batch, count, 4)]),
        "adaptive": (pooling(None), [image, (batch, count, 4)]),
        "deform_conv": (deformed, [*layer[:2], (2, channels, 3, 3), (2,), layer[2]]),
        "attention": (
            attention,
            [(batch, count, 2, 1, 3, 2), (batch, count, 2, 1, 3), (batch, 4, 5, 2, channels)],
        ),
    }


def step(function, count):
    return jax.jit(jax.value_and_grad(lambda *a: jnp.sin(function(*a)).sum(), range(count)))


@each_ratio
@pytest.mark.parametrize("choice", ["cpu", "gpu"])
def test_boxes_that_are_far_or_not_finite(ratio, choice):
    """They change no other box, and add nothing to any gradient, even if their cotangent is NaN."""
    odd = [[np.nan, 1, 3, 3], [1, 1, 3, np.nan], [-90, 1, -80, 3], [1, 1e30, 3, 3e38], [np.inf] * 4]
    boxes = np.array([[[1, 1.2, 4.4, 3], *odd]], "float32")
    x, dy = normal(0, (1, 2, 5, 6), (1, 6, 2, 2, 2), dtype="float32")
    dy[:, 1:] = np.nan
    with use(Choice(as_platform=choice)):
        y, (dx, dboxes) = value_and_grads(pooling(ratio), [x, boxes], dy)
    expected = reference.roi_align(x, boxes[:, :1], dy[:, :1], aligned=True, sampling_ratio=ratio)
    assert_close([y[:, :1], dx, dboxes[:, :1]], expected, 1e-5)
    assert np.isnan(y[:, 1:3]).all() and not y[:, 3:].any() and not dboxes[:, 1:].any()


@each_ratio
def test_a_nan_reaches_only_the_bins_that_read_it(ratio, platform):
    x = np.ones((1, 2, 12, 12), "float32")
    x[0, 0, 0, 0] = np.nan
    y = pooling(ratio)(x, [[[0, 0, 4, 4], [4, 4, 12, 12], [-9, -9, -1, -1]]])
    assert np.argwhere(np.isnan(y)).tolist() == [[0, 0, 0, 0, 0]]


@each_ratio
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_nan_reaches_only_the_gradients_that_depend_on_it(ratio, bad):
    """The first box's first bin reads the first 2x2 pixels of each channel, and no other bin does."""
    x, dy = normal(0, (1, 2, 12, 12), (1, 2, 2, 2, 2), dtype="float32")
    boxes = np.float32([[[0.1, 0.1, 3.7, 3.7], [4.2, 0.1, 11, 9]]])
    _, (dx, dboxes) = value_and_grads(pooling(ratio), [x, boxes], dy)
    bad_x, bad_dy = x.copy(), dy.copy()
    bad_x[0, 0, 0, 0] = bad_dy[0, 0, 0, 0, 0] = bad
    for image, cotangent, reach in ((bad_x, dy, 0), (x, bad_dy, 2)):
        _, found = value_and_grads(pooling(ratio), [image, boxes], cotangent)
        is_spoilt = np.zeros(x.shape, bool)
        is_spoilt[0, 0, :reach, :reach] = True
        np.testing.assert_array_equal(~np.isfinite(found[0]), is_spoilt)
        assert_close([found[0][~is_spoilt], found[1][0, 1]], [dx[~is_spoilt], dboxes[0, 1]], 1e-6)
        assert not np.isfinite(found[1][0, 0]).any()


def test_an_adaptive_box_far_larger_than_the_image():
    x, dy = normal(0, (1, 2, 5, 4), (1, 2, 2, 2, 2), dtype="float32")
    boxes = np.array([[[-300.5, -200, 501, 100.25], [-64, -64, 64, 64]]], "float32")
    found = value_and_grads(pooling(None), [x, boxes], dy)
    expected = reference.roi_align(x, boxes.astype(float), dy, aligned=True, sampling_ratio=None)
    for array, wanted in zip(jax.tree.leaves(found), expected):
        np.testing.assert_allclose(array, wanted, atol=1e-3 * np.abs(wanted).max())


@pytest.mark.parametrize(
    ("name", "sizes"),
    [*((name, (0, 3)) for name in uses()), *((name, (2, 0)) for name in uses() if name != "deform_conv")],
    ids=str,
)
def test_no_examples_boxes_or_queries(name, sizes, quick_compiles):
    function, shapes = uses(*sizes)[name]
    arrays = normal(0, *shapes, dtype="float32")
    assert jax.eval_shape(function, *arrays).size == 0
    assert_close(step(function, len(arrays))(*arrays), [0.0, *map(np.zeros, shapes)], 0)


@pytest.mark.parametrize("padding", [1, "same", "causal"])
def test_zero_offsets_give_conv(padding, x64):
    x, w, bias = normal(0, (7, 6, 4), (3, 2, 2, 6), (6,))
    options = {"stride": (2, 1), "dilation": (1, 2), "groups": 2, "layout": "HWC", "kernel_layout": "HWIO"}
    y = ops.conv(x, w, bias, padding=padding, **options)
    assert_close(ops.deform_conv(x, np.zeros((*y.shape[:2], 12)), w, bias, padding=padding, **options), y)


def test_on_a_pixel_the_slope_is_that_towards_the_next():
    """So the padding before the image has one, and the padding after it has none."""
    x, w = jnp.array([[[3.0, 5]]]), jnp.ones((1, 1, 1))
    slopes = jax.grad(lambda offset: ops.deform_conv(x, offset, w, padding=2).sum())(jnp.zeros((1, 1, 6)))
    assert slopes.tolist() == [[[0, 3, 2, -5, 0, 0]]]


def test_points_that_are_far_or_not_finite(platform):
    points = np.float32([[0.5, 0.5], [np.inf, 0.5], [0.5, -1e30], [np.nan, 0.5]]).reshape(1, 2, 1, 1, 2, 2)
    arrays = [points, np.ones((1, 2, 1, 1, 2), "float32"), np.full((1, 1, 1, 1, 1), 3, "float32")]
    y, (dpoints, dweights, dx) = value_and_grads(
        attention, arrays, np.float32([1, np.nan]).reshape(1, 2, 1, 1)
    )
    np.testing.assert_array_equal(y.ravel(), [3, np.nan])
    assert dweights.ravel().tolist() == [3, 0, 0, 0] and dx.item() == 1 and not dpoints.ravel()[2:].any()


def test_16_bits_sum_in_float32_and_places_do_not_promote():
    half = functools.partial(jnp.ones, dtype="bfloat16")
    weights = jnp.array([256, 1, 1], "bfloat16").reshape(1, 1, 1, 3, 1)
    y = attention(jnp.full((1, 1, 1, 3, 1, 2), 0.5), weights, *[half((1, 1, 1, 1, 1))] * 3)
    assert (y.dtype, y.item()) == ("bfloat16", 258)
    y, (dx, dboxes) = value_and_grads(
        pooling(2, 1), [half((1, 1, 1, 1)), jnp.ones((1, 1024, 4))], half((1, 1024, 1, 1, 1))
    )
    assert (y.dtype, dboxes.dtype, dx.item()) == ("bfloat16", "float32", 1024)
    x = jnp.arange(3000).reshape(1, 1, -1).astype("bfloat16") % 7
    np.testing.assert_array_equal(ops.deform_conv(x, 0 * x, half((1, 1, 1))), x, strict=True)
    assert ops.deform_conv(x, jnp.zeros(x.shape), half((1, 1, 1)), mask=jnp.ones(x.shape)).dtype == "float32"


@each_ratio
def test_layouts_of_boxes(ratio):
    x, boxes = normal(0, (2, 3, 5, 6), (2, 4, 4), dtype="float32")
    y = pooling(ratio, (2, 1))(x, 3 * boxes)
    assert y.shape == (2, 4, 3, 2, 1)
    assert_close(pooling(ratio, (2, 1), layout="CHW")(x[1], 3 * boxes[1]), y[1], 1e-6)
    assert_close(
        pooling(ratio, (2, 1), layout="NHWC")(np.moveaxis(x, 1, -1), 3 * boxes), np.moveaxis(y, 2, -1), 1e-6
    )


@pytest.mark.parametrize("name", ["roi_align", "deform_conv", "attention"])
def test_no_sample_is_kept_for_the_backward_pass(name):
    """Beside the inputs, nothing that is kept grows with the channels."""

    def kept(channels):
        function, shapes = uses(channels=channels)[name]
        arrays = [jax.ShapeDtypeStruct(shape, "float32") for shape in shapes]
        pullback = jax.eval_shape(lambda *a: jax.vjp(function, *a)[1], *arrays)
        return sum(leaf.size for leaf in jax.tree.leaves(pullback)) - sum(array.size for array in arrays)

    assert kept(64) == kept(2)


@pytest.mark.parametrize("name", uses())
def test_a_gpu_gets_no_loop_or_branch(name):
    function, shapes = uses(2, 3000)[name]
    text = lowered(
        step(function, len(shapes)), *(jax.ShapeDtypeStruct(s, "float32") for s in shapes), platform="cuda"
    )
    assert "stablehlo.scatter" in text and not any(f"stablehlo.{op}" in text for op in ("while", "case"))


@pytest.mark.parametrize("name", ["roi_align", "adaptive", "attention"])
def test_export_with_a_symbolic_number_of_boxes_or_queries(name, quick_compiles):
    (function, shapes), (_, symbolic) = (
        uses(2, count)[name] for count in (3, *jax.export.symbolic_shape("k"))
    )
    arrays, program = normal(0, *shapes, dtype="float32"), step(function, len(shapes))
    exported = jax.export.export(program)(*(jax.ShapeDtypeStruct(shape, "float32") for shape in symbolic))
    assert_close(exported.call(*arrays), program(*arrays), 1e-5)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_sharded_examples_channels_and_heads(axis_type, quick_compiles):
    def network(x, values, boxes, points):
        pooled = ops.pixel_shuffle(ops.pixel_unshuffle(x, 2), 2)
        listed = ops.grid_sample(jnp.moveaxis(x, 1, -1), boxes[..., :2], layout="NHWC")
        return pooling(2)(pooled, boxes), listed, attention(points, points[..., 0], values)

    arrays = normal(0, (2, 4, 4, 6), (2, 4, 5, 2, 3), (2, 3, 4), (2, 3, 2, 1, 2, 2), dtype="float32")
    program = jax.jit(
        lambda *a: (network(*a), jax.grad(lambda a: sum(jnp.sin(y).sum() for y in network(*a)))(a))
    )
    expected = program(*arrays)
    with jax.set_mesh(jax.make_mesh((2, 2), ("n", "c"), (axis_type,) * 2)):
        specs = [P("n", "c"), P("n", None, None, "c"), P("n"), P("n")]
        assert_close(program(*jax.device_put(arrays, specs)), expected, 1e-5)


@pytest.mark.parametrize("split", [P("c"), P(None, "c"), P("n")], ids=str)
def test_a_deformable_layer_whose_weight_is_split(split, quick_compiles):
    function, shapes = uses(count=1)["deform_conv"]
    arrays, program = normal(0, *shapes, dtype="float32"), step(function, len(shapes))
    expected = program(*arrays)
    with jax.set_mesh(jax.make_mesh((2, 2), ("n", "c"), (AxisType.Explicit,) * 2)):
        specs = [P("n", "c"), P("n"), split, P(), P()]
        assert_close(program(*jax.device_put(arrays, specs)), expected, 1e-5)


@pytest.mark.parametrize("axes", [(0, None), (None, 0)], ids=str)
def test_vmap_of_the_adaptive_count(axes, quick_compiles):
    x, boxes = normal(0, (3, 2, 4, 5, 6), (3, 2, 5, 4), dtype="float32")
    arrays, program = [x, np.abs(3 * boxes).cumsum(-1)], step(pooling(None), 2)
    found = jax.vmap(program, axes)(*(a[2] if axis is None else a for a, axis in zip(arrays, axes)))
    assert_close(jax.tree.map(lambda a: a[2], found), program(*(a[2] for a in arrays)), 1e-5)


@each_ratio
def test_vmap_over_split_boxes_of_an_image_with_split_channels(ratio, quick_compiles):
    x, boxes = normal(0, (4, 6, 6), (2, 4, 4), dtype="float32")
    arrays = [x, np.abs(3 * boxes).cumsum(-1)]
    program = step(jax.vmap(pooling(ratio, layout="CHW"), (None, 0)), 2)
    expected = program(*arrays)
    with jax.set_mesh(jax.make_mesh((2, 2), ("n", "c"), (AxisType.Explicit,) * 2)):
        assert_close(program(*jax.device_put(arrays, [P("c"), P("n")])), expected, 1e-5)


def test_a_shuffle_whose_devices_share_a_window():
    (x,) = normal(0, (2, 12, 3, 3), dtype="float32")
    with jax.set_mesh(jax.make_mesh((2,), ("c",), (AxisType.Explicit,))):
        y = ops.pixel_shuffle(jax.device_put(x, P(None, "c")), 2)
    np.testing.assert_array_equal(y, reference.pixel_shuffle(x, (2, 2)))


def test_explain_and_tune(quick_compiles):
    function, shapes = uses()["attention"]
    rows = ops.explain(step(function, 3), *normal(0, *shapes, dtype="float32")).rows
    assert {(row.operator, row.method) for row in rows} == {("deformable_attention", "slices")}
    (row,) = ops.tune(function, *normal(0, *shapes, dtype="float32")).rows
    assert set(row.errors) == {"plain", "slices", "taps", "lists"} and not row.dropped


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("shuffle", [ops.pixel_shuffle, ops.pixel_unshuffle])
def test_a_shuffle_is_one_transpose(shuffle, layout):
    """With one more on either side, it takes ten times as long on a CPU."""
    program = jax.jit(functools.partial(shuffle, factor=2, layout=layout))
    assert program.lower(jnp.ones((2, 8, 8, 8))).as_text().count("stablehlo.transpose") == 1


@pytest.mark.parametrize("dtype", ["int32", "bool"])
def test_the_shuffles_copy_integers(dtype):
    x = np.random.default_rng(0).integers(0, 2 if dtype == "bool" else 2**31, (2, 12, 20, 30)).astype(dtype)
    y = ops.pixel_shuffle(x, (3, 2))
    np.testing.assert_array_equal(y, reference.pixel_shuffle(x, (3, 2)), strict=True)
    np.testing.assert_array_equal(ops.pixel_unshuffle(y, (3, 2)), x, strict=True)


@pytest.mark.parametrize("choice", ["cpu", "gpu"])
def test_a_detector_under_one_jit(choice):
    """Its places are computed, and lie where pixels meet, so two kernels could round them apart."""
    x, w, noise = normal(0, (2, 32, 24, 30), (32, 32, 3, 3), (2, 32, 24, 30), dtype="float32")
    lattice = np.float32(np.indices((24, 30))[::-1].reshape(2, -1).T)
    corners = np.float32(np.random.default_rng(0).integers(0, 10, (2, 40, 2)))

    def layers(x, w, shift):
        offset = jnp.full((2, 18, 24, 30), 0.3) * (10 * shift)
        points = ((lattice + 0.5 + 3 * shift) / np.float32([30, 24])).reshape(1, -1, 1, 1, 1, 2).repeat(2, 0)
        boxes = (jnp.concatenate([corners, corners + 14], -1) + 3 * shift) / 0.3
        values = jnp.moveaxis(x, 1, -1)[:, :, :, None]
        return (
            ops.deform_conv(x, offset, w, padding=1),
            attention(points, jnp.ones(points.shape[:-1]), values),
            pooling(2, 7, spatial_scale=0.3)(x, boxes),
        )

    def gradient(x, w, shift):
        ys, pullback = jax.vjp(lambda x: layers(x, w, shift), x)
        return ys, pullback((noise + ys[0], *ys[1:]))[0]

    with use(Choice(as_platform=choice)):
        ys, dx = jax.jit(gradient)(x, w / 17, np.float32(1) / 3)
    options = {"stride": (1, 1), "padding": [(1, 1)] * 2, "dilation": (1, 1), "groups": 1}
    ones, ys = np.ones((2, 18, 24, 30)), [np.asarray(y, float) for y in ys]
    points = ((lattice + 1.5) / [30, 24]).reshape(1, -1, 1, 1, 1, 2).repeat(2, 0)
    first = reference.deform_conv(x, ones, w / 17, np.zeros(32), ones[:, :9], noise + ys[0], **options)
    second = reference.deformable_attention(
        points, np.ones(points.shape[:-1]), np.moveaxis(x, 1, -1)[:, :, :, None], ys[1]
    )
    boxes = np.concatenate([corners, corners + 14], -1) + 1.0
    third = reference.roi_align(x, boxes, ys[2], aligned=True, sampling_ratio=2)
    assert_close(ys, [first[0], second[0], third[0]], 2e-5)
    assert_close(dx, first[1] + np.moveaxis(second[3][:, :, :, 0], -1, 1) + third[1], 2e-5)
