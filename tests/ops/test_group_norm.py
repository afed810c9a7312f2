import jax
import numpy as np
import pytest

import reference
from handgrad import ops
from support import assert_close, normal, value_and_grads


@pytest.mark.parametrize(("shape", "groups", "masked"), [((2, 6, 3, 4), 2, True), ((3, 4), 2, False)])
def test_against_the_reference(platform, x64, shape, groups, masked):
    x, dy, scale, bias = normal(0, shape, shape, shape[1], shape[1])
    mask = np.random.default_rng(0).random(shape) < 0.7 if masked else None
    expected = reference.group_norm(x, groups, scale, bias, dy, mask if masked else True)
    x = np.where(mask, x, np.nan) if masked else x
    found = value_and_grads(lambda x, *a: ops.group_norm(x, groups, *a, mask=mask), [x, scale, bias], dy)
    assert_close(found, expected)


def test_a_large_mean_in_one_example_with_channels_last(platform):
    x, dy = normal(0, (1, 4, 6, 5), (1, 4, 6, 5), dtype=np.float32)
    x += 1e5
    y, (dx, _, _) = reference.group_norm(x, 2, np.ones(4), np.zeros(4), dy)
    x, dy, y, dx = (np.moveaxis(array[0], 0, -1) for array in (x, dy, y, dx))
    assert_close(value_and_grads(lambda x: ops.group_norm(x, 2, layout="HWC"), [x], dy), (y, dx), 1e-5)


def test_cells_split_unevenly_over_a_mapped_axis(x64):
    x, dy, scale, bias = normal(0, (2, 4, 6), (2, 4, 6), 4, 4)
    mask = np.arange(6) < np.array([[6], [2]])  # the second example's last parts are all padding

    def in_parts(x, scale, bias):
        def part(x, mask):
            return ops.group_norm(x, 2, scale, bias, mask=mask, axis_name="cells")

        return jax.vmap(part, (2, 1), 2, "cells")(x.reshape(2, 4, 3, 2), mask.reshape(2, 3, 2)).reshape(
            x.shape
        )

    expected = reference.group_norm(x, 2, scale, bias, dy, mask[:, None])
    assert_close(value_and_grads(in_parts, [x, scale, bias], dy), expected)


def test_an_empty_or_fully_masked_batch_has_zero_gradients():
    def total(scale, x):
        y = ops.group_norm(x, 2, scale, scale, mask=np.zeros(len(x), bool))
        return y.sum() + ops.group_norm(x[:0], 2, scale).sum()

    assert_close(jax.jit(jax.value_and_grad(total))(np.ones(4), np.full((2, 4, 3), np.nan)), (0, np.zeros(4)))
