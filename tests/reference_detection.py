"""Detection's operators in NumPy, one image, box, head or kernel position at a time. Channels are first."""

import itertools
import math

import numpy as np


def _read(image, places, dy):
    """Reads `(C, *size)` linearly at `(rank, ...)`, with zeros outside. Returns y, dimage and dplaces."""
    y, dimage, dplaces = np.zeros(dy.shape), np.zeros(image.shape), np.zeros(places.shape)
    for corner in itertools.product((0, 1), repeat=len(places)):
        cells = [np.floor(place) + step for place, step in zip(places, corner)]
        inside = np.all([(cell >= 0) & (cell < n) for cell, n in zip(cells, image.shape[1:])], 0)
        at = slice(None), *(cell[inside].astype(int) for cell in cells)
        factors = np.array([1 - abs(place - cell)[inside] for place, cell in zip(places, cells)])
        y[:, inside] += factors.prod(0) * image[at]
        np.add.at(dimage, at, factors.prod(0) * dy[:, inside])
        for axis, step in enumerate(corner):
            slope = (2 * step - 1) * np.delete(factors, axis, 0).prod(0)
            dplaces[axis][inside] += slope * (image[at] * dy[:, inside]).sum(0)
    return y, dimage, dplaces


def roi_align(x, boxes, dy, *, aligned, sampling_ratio, spatial_scale=1.0):
    """y, dx and dboxes."""
    y, dx, dboxes = np.zeros(dy.shape), np.zeros(x.shape), np.zeros(boxes.shape)
    bins, size = np.array(dy.shape[3:]), np.array(x.shape[2:])[:, None, None]
    for n, k in np.ndindex(boxes.shape[:2]):
        start, end = (boxes[n, k] * spatial_scale - aligned / 2).reshape(2, 2)[:, ::-1]
        is_free = aligned | (end - start >= 1)
        length = np.where(is_free, end - start, 1)
        counts = np.array([sampling_ratio or math.ceil(each) for each in length / bins])
        if counts.min() < 1:
            continue
        numbers, totals = np.indices(bins * counts) + 0.5, (bins * counts)[:, None, None]
        places = start[:, None, None] + length[:, None, None] * numbers / totals
        share = ((places >= -1) & (places <= size)).all(0) / counts.prod()
        spread = dy[n, k].repeat(counts[0], 1).repeat(counts[1], 2) * share
        samples, dimage, dplaces = _read(x[n], places.clip(0, size - 1), spread)
        y[n, k] = (samples * share).reshape(-1, bins[0], counts[0], bins[1], counts[1]).sum((2, 4))
        dx[n] += dimage
        dplaces *= (places > 0) & (places < size - 1)
        dend = (dplaces * numbers / totals).sum((1, 2)) * is_free
        dboxes[n, k] = spatial_scale * np.concatenate([(dplaces.sum((1, 2)) - dend)[::-1], dend[::-1]])
    return y, dx, dboxes


def deform_conv(x, offset, w, bias, mask, dy, *, stride, padding, dilation, groups):
    """y, then the gradient of each array. `padding` is a (low, high) pair for each axis."""
    rank, kernel, channels = x.ndim - 2, w.shape[2:], x.shape[1]
    sets = offset.shape[1] // (rank * math.prod(kernel))
    y, dx, doffset, dw, dmask = (np.zeros(array.shape) for array in (dy, x, offset, w, mask))
    outputs, inputs = np.indices(w.shape[:2])
    inputs = inputs + outputs // (len(w) // groups) * w.shape[1]
    dense, pixels = np.zeros((len(w), channels, *kernel)), np.indices(dy.shape[2:])
    dense[outputs, inputs] = w
    ddense = np.zeros(dense.shape)
    for n, (number, (which, *tap)) in itertools.product(range(len(x)), enumerate(np.ndindex(sets, *kernel))):
        own = slice(which * channels // sets, (which + 1) * channels // sets)
        moves = slice(number * rank, (number + 1) * rank)
        places = [p * s + k * d - low for p, s, k, d, (low, _) in zip(pixels, stride, tap, dilation, padding)]
        back = np.tensordot(dense[:, own, *tap].T, dy[n], 1)
        samples, dimage, doffset[n, moves] = _read(
            x[n, own], places + offset[n, moves], back * mask[n, number]
        )
        y[n] += np.tensordot(dense[:, own, *tap], samples * mask[n, number], 1)
        dx[n, own] += dimage
        dmask[n, number] = (back * samples).sum(0)
        ddense[:, own, *tap] += np.tensordot(dy[n], samples * mask[n, number], [range(1, rank + 1)] * 2)
    dw[:] = ddense[outputs, inputs]
    return y + bias.reshape(-1, *[1] * rank), dx, doffset, dw, dy.sum((0, *range(2, dy.ndim))), dmask


def deformable_attention(points, weights, *values_and_dy):
    """y, dpoints, dweights and the gradient of each level."""
    *values, dy = values_and_dy
    y, dpoints, dweights, *dvalues = (np.zeros(array.shape) for array in (dy, points, weights, *values))
    for n, head, level, p in np.ndindex(len(points), *weights.shape[2:]):
        image, at = np.moveaxis(values[level][n, :, :, head], -1, 0), (n, slice(None), head, level, p)
        size = np.array(image.shape[1:])[:, None]
        samples, dimage, dplaces = _read(
            image, points[at].T[::-1] * size - 0.5, dy[n, :, head].T * weights[at]
        )
        y[n, :, head] += (samples * weights[at]).T
        dvalues[level][n, :, :, head] += np.moveaxis(dimage, 0, -1)
        dpoints[at], dweights[at] = (dplaces * size)[::-1].T, (samples * dy[n, :, head].T).sum(0)
    return y, dpoints, dweights, *dvalues


def pixel_shuffle(x, factors):
    taps = math.prod(factors)
    y = np.zeros((len(x), x.shape[1] // taps, *np.multiply(x.shape[2:], factors)), x.dtype)
    for number, tap in enumerate(np.ndindex(*factors)):
        y[..., *(slice(k, None, f) for k, f in zip(tap, factors))] = x[:, number::taps]
    return y
