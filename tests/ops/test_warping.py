"""What sampling, unfolding and unpooling promise beyond their ordinary values."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.ndimage import map_coordinates
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import reference
from handgrad import ops
from handgrad.ops._fast.cpu.sampling import STRIP_ELEMENTS
from support import assert_close, lowered, normal, value_and_grads


@pytest.mark.parametrize("method", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("padding_mode", ["zeros", "border", "reflection"])
def test_points_that_are_far_or_not_finite(method, padding_mode):
    x = np.array([[[1, 2, 4, 8, 16]]], "float32")
    grid = np.array([1.0, -np.inf, np.inf, -1e30, 3e38, np.nan], "float32").reshape(1, -1, 1)
    sample = functools.partial(ops.grid_sample, method=method, padding_mode=padding_mode, align_corners=True)
    y, (dx, dgrid) = value_and_grads(sample, [x, grid], np.array([[[1, 0, 0, 0, 0, np.nan]]], "float32"))
    outside = {"zeros": [0, 0, 0, 0], "border": [1, 16, 1, 16], "reflection": [1, 16, 1, 16]}[padding_mode]
    np.testing.assert_array_equal(y[0, 0], [16, *outside, np.nan])
    assert dx.tolist() == [[[0, 0, 0, 0, 1]]] and not dgrid[0, 1:5].any()


@pytest.mark.parametrize(("method", "reach"), [("nearest", 0.51), ("linear", 1), ("cubic", 2)])
def test_no_nan_crosses_the_edge_of_the_image(method, reach):
    grid = np.array([[[[-reach, 1], [1, 3 + reach], [1, -9], [40, 40]]]], "float32")
    sample = functools.partial(ops.grid_sample, method=method, normalised=False)
    y, (_, dgrid) = value_and_grads(sample, [np.full((1, 2, 4, 4), np.nan), grid], jnp.ones((1, 2, 1, 4)))
    assert not y.any() and not dgrid.any()
    _, (dx, dgrid) = value_and_grads(
        sample, [np.ones((1, 2, 4, 4)), grid[:, :, 1:]], jnp.full((1, 2, 1, 3), np.nan)
    )
    assert not dx.any() and not dgrid.any()


def test_a_last_strip_that_is_partly_filled_counts_each_point_once():
    x, grid, dy = normal(0, (2, 300, 9, 8), (2, 25, 22, 2), (2, 300, 25, 22), dtype="float32")
    assert dy.size > 2 * STRIP_ELEMENTS
    _, (dx, _) = value_and_grads(ops.grid_sample, [x, grid], dy)
    assert_close(dx, reference.grid_sample(*(a.astype(float) for a in (x, grid, dy)))[1], 1e-5)


def test_export_with_symbolic_channels_and_points():
    x, grid = normal(0, (1, 3, 4, 5), (1, 6, 2, 2), dtype="float32")
    channels, rows = jax.export.symbolic_shape("channels, rows")
    types = (jax.ShapeDtypeStruct(shape, "float32") for shape in ((1, channels, 4, 5), (1, rows, 2, 2)))
    step = jax.jit(jax.value_and_grad(lambda *a: jnp.sin(ops.grid_sample(*a)).sum(), (0, 1)))
    assert_close(jax.export.export(step)(*types).call(x, grid), step(x, grid), 1e-5)


def test_a_16_bit_image_stays_in_place_and_sums_in_float32():
    x = np.random.default_rng(0).integers(1, 200, (1, 1, 2, 3000)).astype(jnp.bfloat16)
    y = ops.grid_sample(x, ops.affine_grid(jnp.eye(2, 3, dtype=x.dtype)[None], (2, 3000)))
    assert y.dtype == x.dtype
    np.testing.assert_allclose(y.astype(float), x.astype(float), atol=0.1)
    sample = functools.partial(ops.grid_sample, normalised=False)
    _, (dx, _) = value_and_grads(
        sample, [x, np.zeros((1, 32, 32, 2), x.dtype)], np.ones((1, 1, 32, 32), x.dtype)
    )
    assert dx[0, 0, 0, 0] == 1024


@pytest.mark.parametrize(
    ("mode", "options"),
    [
        ("constant", {}),
        ("nearest", {"padding_mode": "border"}),
        ("reflect", {"padding_mode": "reflection"}),
        ("mirror", {"padding_mode": "reflection", "align_corners": True}),
    ],
)
def test_the_call_that_equals_map_coordinates(mode, options):
    image, (rows, columns) = normal(0, (4, 5), (2, 9, 9), dtype="float32")
    grid = 6 * np.stack([columns, rows], -1)
    found = ops.grid_sample(image[None], grid, normalised=False, layout="CHW", **options)[0]
    assert_close(
        found, jax.jit(lambda *a: map_coordinates(*a, 1, mode))(image, [6 * rows, 6 * columns]), 1e-5
    )


@pytest.mark.parametrize("out", [(), (12,), (2, 3, 2)])
def test_a_grid_has_any_number_of_axes(out):
    x, grid, dy = normal(0, (2, 3, 4, 5), (2, *out, 2), (2, 3, *out), dtype="float32")
    expected = reference.grid_sample(*(array.astype(float) for array in (x, grid, dy)))
    assert_close(value_and_grads(ops.grid_sample, [x, grid], dy), expected, 1e-5)
    found = ops.grid_sample(np.moveaxis(x[0], 0, -1), grid[0], layout="HWC")
    assert_close(found, np.moveaxis(expected[0][0], 0, -1), 1e-5)


def test_cubic_volumes(x64):
    x, grid, dy = normal(0, (1, 2, 4, 5, 3), (1, 2, 3, 4, 3), (1, 2, 2, 3, 4))
    found = value_and_grads(functools.partial(ops.grid_sample, method="cubic"), [x, grid], dy)
    assert_close(found, reference.grid_sample(x, grid, dy, "cubic"))


def test_higher_derivatives_in_the_grid(x64):
    """Against differences of the reference's gradients."""
    x, grid, dy, move = normal(0, (2, 3, 5, 6), (2, 4, 3, 2), (2, 3, 4, 3), (2, 4, 3, 2))
    options = {"method": "cubic", "padding_mode": "reflection"}

    def gradients(grid):
        return value_and_grads(functools.partial(ops.grid_sample, **options), [x, grid], dy)

    ahead, behind = (reference.grid_sample(x, grid + step * move, dy, **options) for step in (1e-6, -1e-6))
    assert_close(jax.jvp(gradients, [grid], [move])[1], [(a - b) / 2e-6 for a, b in zip(ahead, behind)], 1e-7)


def test_integers_and_single_examples():
    labels = np.array([[[2**31 - 1, 7, -(2**31)]]], "int32")
    flipped = ops.grid_sample(
        labels, ops.affine_grid([[-1, 0, 0], [0, 1, 0]], (1, 3)), method="nearest", layout="CHW"
    )
    np.testing.assert_array_equal(flipped, labels[..., ::-1], strict=True)
    patches = ops.unfold(np.array([[True, False, True]]), 2, padding=(1, 0), layout="CL")
    np.testing.assert_array_equal(patches, np.array([[0, 1, 0], [1, 0, 1]], bool), strict=True)


def test_labels_are_warped_beside_an_image():
    def loss(grid):
        labels = ops.grid_sample(jnp.array([[[3, 5]]]), grid, method="nearest")
        return ops.grid_sample(jnp.array([[[1.0, 5]]]), grid).sum(), labels

    dgrid, labels = jax.grad(loss, has_aux=True)(jnp.array([[[0.25]]]))
    assert (dgrid.item(), labels.item()) == (4, 5)


def test_fold_is_explained_from_its_patches():
    (row,) = ops.explain(lambda patches: ops.fold(patches, (4, 5), 2), jnp.ones((1, 8, 3, 4))).rows
    assert (row.operator, row.part, row.shapes) == ("fold", "forward", "float32 1x3x4x8 to 1x4x5x2")


def test_an_empty_batch():
    def network(x, theta):
        y = ops.fold(ops.unfold(ops.grid_sample(x, ops.affine_grid(theta, 4)), 2), 4, 2)
        return ops.max_unpool(*ops.max_pool(y, 2, return_indices=True), 4)

    x, theta = np.ones((0, 3, 4, 4), "float32"), np.ones((0, 2, 3), "float32")
    assert_close(value_and_grads(network, [x, theta], x), [x, x, theta])


def test_traced_indices_out_of_range_are_skipped(x64):
    unpool = functools.partial(ops.max_unpool, output_size=3)
    y, indices = jnp.array([[[1.0, 2, 3, 4, 5]]]), jnp.array([[[2, -1, 2**32 + 1, 0, 0]]])
    placed, pullback = jax.vjp(lambda y: jax.jit(unpool)(y, indices), y)
    assert placed.tolist() == [[[5, 0, 1]]] and pullback(placed)[0].tolist() == [[[1, 0, 0, 0, 5]]]


def test_regions_share_their_image():
    def loss(x, grids):
        return jnp.sin(jax.vmap(ops.grid_sample, (None, 0))(x, grids)).sum()

    x, grids = np.ones((1, 64, 32, 32), "float32"), np.ones((100, 1, 2, 2, 2), "float32")
    program = jax.jit(jax.grad(loss, (0, 1))).lower(x, grids).compile()
    assert program.memory_analysis().temp_size_in_bytes < 10 * x.nbytes


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_sharded_examples_and_channels(axis_type):
    def network(x, grid):
        y = ops.fold(ops.unfold(ops.grid_sample(x, grid), 1), 4, 1)
        return ops.max_unpool(*ops.max_pool(y, 2, return_indices=True), 4)

    x, grid, dy = normal(0, (4, 2, 5, 5), (4, 4, 4, 2), (4, 2, 4, 4), dtype="float32")
    expected = value_and_grads(network, [x, grid], dy)
    with jax.set_mesh(jax.make_mesh((2, 2), ("n", "c"), (axis_type,) * 2)):
        x, grid, dy = jax.device_put((x, grid, dy), (P("n", "c"), P("n"), P("n", "c")))
        assert_close(value_and_grads(network, [x, grid], dy), expected, 1e-6)


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_the_program_does_not_grow(target):
    def loss(x, theta):
        y = ops.grid_sample(x, ops.affine_grid(theta, x.shape[2:]))
        y = ops.fold(ops.unfold(y, 3), x.shape[2:], 3)
        return jnp.sin(ops.max_unpool(*ops.max_pool(y, 2, return_indices=True), x.shape[2:])).sum()

    small, large = (
        lowered(
            jax.grad(loss, (0, 1)),
            jax.ShapeDtypeStruct((2, 3, n, n), "float32"),
            jnp.ones((2, 2, 3)),
            platform=target,
        )
        for n in (256, 1024)  # each has several whole strips
    )
    assert small.count("\n") == large.count("\n")
    assert target == "cpu" or not any(f"stablehlo.{op}" in large for op in ("while", "case"))
