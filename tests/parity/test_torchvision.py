"""RoI align and deformable convolution against torchvision's own kernels: values and every gradient."""

import functools

import numpy as np
import pytest

from handgrad import ops
from support import assert_close, normal, value_and_grads

torch = pytest.importorskip("torch")
vision = pytest.importorskip("torchvision.ops")


def both(ours, theirs, *arrays):
    """Each library's value and gradients. torchvision gives its boxes none."""
    leaves = [torch.tensor(array, requires_grad=True) for array in arrays]
    y = theirs(*leaves)
    (dy,) = normal(1, y.shape, dtype=arrays[0].dtype)
    gradients = torch.autograd.grad(y, leaves, torch.tensor(dy), allow_unused=True)
    value, found = value_and_grads(ours, arrays, dy)
    pairs = zip((value, *found), (y, *gradients))
    return zip(*((np.array(mine), each.detach().numpy()) for mine, each in pairs if each is not None))


def check_pooling(x, boxes, size, tolerance, *, aligned, sampling_ratio, spatial_scale=1):
    def theirs(x, boxes):
        y = vision.roi_align(x, list(boxes), size, spatial_scale, sampling_ratio or -1, aligned)
        return y.unflatten(0, boxes.shape[:2])

    options = {"aligned": aligned, "sampling_ratio": sampling_ratio, "spatial_scale": spatial_scale}
    assert_close(
        *both(functools.partial(ops.roi_align, output_size=size, **options), theirs, x, boxes), tolerance
    )


@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize("sampling_ratio", [1, 2, 3, None])
def test_roi_align(sampling_ratio, aligned, rng, x64):
    """Boxes are ordinary, reversed, empty, far outside and larger than the image."""
    boxes = rng.uniform(-30, 70, (2, 60, 4))
    boxes[:, :30, 2:] = boxes[:, :30, :2] + rng.uniform(0, 30, (2, 30, 2))
    if aligned and not sampling_ratio:  # torchvision fails on a box that is reversed along one axis
        boxes = np.sort(boxes.reshape(2, 60, 2, 2), 2).reshape(boxes.shape)
    boxes[0, :4] = [[5, 5, 5, 5], [0, 0, 0, 0], [900, 900, 950, 990], [-500, -700, 800, 600]]
    options = {"aligned": aligned, "sampling_ratio": sampling_ratio, "spatial_scale": 0.3}
    check_pooling(rng.standard_normal((2, 3, 11, 14)), boxes, (3, 5), 1e-10, **options)


@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize("sampling_ratio", [2, None])
def test_whole_boxes_in_float32(sampling_ratio, aligned, rng):
    """Their samples lie exactly on the margin, and their sides are multiples of the bins."""
    starts = rng.integers(-24, 60, (2, 200, 2)) / 2
    boxes = np.concatenate([starts, starts + 7 * rng.integers(1, 16, starts.shape)], -1).astype("float32")
    x = rng.standard_normal((2, 16, 25, 34), "float32")
    check_pooling(x, boxes, 7, 2e-5, aligned=aligned, sampling_ratio=sampling_ratio)


def layers(**options):
    return [
        lambda x, offset, w, bias, mask=None, f=f: f(x, offset, w, bias, mask=mask, **options)
        for f in (functools.partial(ops.deform_conv, groups=options.pop("groups", 1)), vision.deform_conv2d)
    ]


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(("groups", "sets"), [(1, 1), (2, 3), (6, 2), (1, 6)])
def test_deform_conv(groups, sets, masked, rng, x64):
    kernel, stride, dilation, padding = map(tuple, rng.integers([[1], [1], [1], [0]], 4, (4, 2)).tolist())
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    x, w, bias = normal(0, (2, 6, 12, 9), (12, 6 // groups, *kernel), (12,))
    size, points = ops.conv(x, w, **options).shape[2:], sets * np.prod(kernel)
    offset, mask = normal(2, (2, 2 * points, *size), (2, points, *size))
    assert_close(*both(*layers(**options), x, 3 * offset, w, bias, *[mask] * masked))


def test_zero_offsets_at_a_padded_border(x64):
    """Libraries disagree on the slope of a point that lies one pixel before the image."""
    x, w, bias = normal(0, (2, 3, 5, 6), (4, 3, 3, 3), (4,))
    found, expected = both(*layers(padding=1), x, np.zeros((2, 18, 5, 6)), w, bias)
    assert found[2][:, 0, 0, 1:].all()
    assert_close(found, expected)
