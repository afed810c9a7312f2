"""Seeded options against PyTorch: values and every gradient."""

import itertools

import numpy as np
import pytest

from handgrad import ops
from support import assert_close, normal, value_and_grads

torch = pytest.importorskip("torch")
F = torch.nn.functional
pytestmark = pytest.mark.usefixtures("x64", "quick_compiles")


def assert_same(ours, theirs, *arrays):
    leaves = [torch.tensor(array, requires_grad=True) for array in arrays]
    y = theirs(*leaves)
    (dy,) = normal(1, y.shape)
    expected = [each.detach().numpy() for each in (y, *torch.autograd.grad(y, leaves, torch.tensor(dy)))]
    assert_close(value_and_grads(ours, arrays, dy), expected)


@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("padding_mode", ["zeros", "border", "reflection"])
@pytest.mark.parametrize(
    ("method", "rank"), [("nearest", 2), ("bilinear", 2), ("bicubic", 2), ("bilinear", 3)]
)
def test_grid_sample(method, rank, padding_mode, align_corners, rng):
    """Many points lie on a cell, between two, on a border or on a mirror."""
    x = rng.standard_normal((2, 3, *rng.permutation([1, 4, 5, 8])[:rank]))
    grid = rng.integers(-60, 61, (2, *[7] * rank, rank)) / rng.choice([8, 16, 53.7], (2, *[7] * rank, rank))
    options = {"padding_mode": padding_mode, "align_corners": align_corners}
    assert_same(
        lambda *a: ops.grid_sample(*a, method=method, **options),
        lambda *a: F.grid_sample(*a, method, **options),
        x,
        grid,
    )


@pytest.mark.filterwarnings("ignore:Since version 1.3.0")
@pytest.mark.parametrize(
    ("size", "align_corners"), list(itertools.product([(4, 7), (3, 1, 6)], [False, True]))
)
def test_affine_grid(size, align_corners):
    assert_same(
        lambda theta: ops.affine_grid(theta, size, align_corners=align_corners),
        lambda theta: F.affine_grid(theta, (2, 1, *size), align_corners),
        *normal(0, (2, len(size), len(size) + 1)),
    )


@pytest.mark.parametrize("seed", range(6))
def test_unfold_and_fold(seed):
    rng = np.random.default_rng(seed)
    window, stride, dilation, padding = rng.integers([[1], [1], [1], [0]], 4, (4, 2)).tolist()
    options, x = (
        {"stride": stride, "dilation": dilation, "padding": padding},
        rng.standard_normal((2, 3, 9, 8)),
    )
    assert_same(
        lambda x: ops.unfold(x, window, **options).reshape(2, 3 * np.prod(window), -1),
        lambda x: F.unfold(x, window, **options),
        x,
    )
    assert_same(
        lambda patches: ops.fold(patches, (9, 8), window, **options),
        lambda patches: F.fold(patches.flatten(2), (9, 8), window, **options),
        rng.standard_normal(ops.unfold(x, window, **options).shape),
    )


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_indices_with_ties_and_nan(rank, rng):
    x = rng.choice([0, 1, -np.inf, np.nan], (2, 9, 7, 6, 8)[: 2 + rank], p=[0.5, 0.3, 0.15, 0.05])
    options = {"stride": 2, "padding": 1, "dilation": 1 + rank % 2, "ceil_mode": True, "return_indices": True}
    expected = getattr(F, f"max_pool{rank}d")(torch.tensor(x), 3, **options)[1]
    np.testing.assert_array_equal(ops.max_pool(x, 3, **options)[1], expected.int(), strict=True)
    expected = getattr(F, f"adaptive_max_pool{rank}d")(torch.tensor(x), 4, True)[1]
    np.testing.assert_array_equal(ops.adaptive_max_pool(x, 4, return_indices=True)[1], expected)


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_max_unpool(rank):
    (x,) = normal(0, (2, 3, 7, 6, 5)[: 2 + rank])
    pool, unpool = (getattr(F, f"max_{name}{rank}d") for name in ("pool", "unpool"))
    assert_same(
        lambda x: ops.max_unpool(*ops.max_pool(x, 2, return_indices=True), x.shape[2:]),
        lambda x: unpool(*pool(x, 2, return_indices=True), 2, output_size=x.shape[2:]),
        x,
    )


def test_deformable_attention(rng):
    def theirs(points, weights, *values):
        total = 0
        for x, grid, gains in zip(values, points.unbind(3), weights.unbind(3)):
            images, grids = x.permute(0, 3, 4, 1, 2).flatten(0, 1), grid.transpose(1, 2).flatten(0, 1)
            samples = F.grid_sample(images, 2 * grids - 1, align_corners=False).unflatten(0, (2, 3))
            total = total + torch.einsum("nhdqp,nqhp->nqhd", samples, gains)
        return total

    assert_same(
        lambda points, weights, *values: ops.deformable_attention(values, points, weights),
        theirs,
        rng.integers(-8, 41, (2, 30, 3, 2, 4, 2)) / 32,
        *normal(0, (2, 30, 3, 2, 4), (2, 8, 16, 3, 5), (2, 4, 1, 3, 5)),
    )


@pytest.mark.parametrize("name", ["pixel_shuffle", "pixel_unshuffle"])
def test_the_shuffles(name):
    assert_same(
        lambda x: getattr(ops, name)(x, 3), lambda x: getattr(F, name)(x, 3), *normal(0, (2, 18, 6, 9))
    )
