"""Plain float64 NumPy versions of the operators, written from their definitions. Channels come first."""

import itertools
import math

import numpy as np


def _source(index, size, mode):
    """The cell that a padded position copies, or None for a zero."""
    if 0 <= index < size:
        return index
    if mode == "reflect":
        index %= max(2 * size - 2, 1)
        return index if index < size else 2 * size - 2 - index
    return {"zeros": None, "replicate": min(max(index, 0), size - 1), "circular": index % size}[mode]


def _taps(size, kernel, out_size, stride, padding, dilation, padding_mode):
    """Yields each tap, with indices for the cells of x and of y that it joins."""

    def along(n, taps, results, stride, dilation, padding):
        for k in range(taps):
            sources = [
                _source(p * stride + k * dilation - padding[0], n, padding_mode) for p in range(results)
            ]
            if met := [p for p, q in enumerate(sources) if q is not None]:
                yield k, [sources[p] for p in met], met

    for axes in itertools.product(*map(along, size, kernel, out_size, stride, dilation, padding)):
        tap, x_cells, y_cells = zip(*axes)
        yield (..., *tap), (..., *np.ix_(*x_cells)), (..., *np.ix_(*y_cells))


def _by_group(image, groups):
    """`(N, groups, channels of a group, cells)`"""
    return image.reshape(len(image), groups, image.shape[1] // groups, -1)


def conv(x, w, *, stride, padding, dilation, groups, padding_mode="zeros"):
    axes = zip(x.shape[2:], w.shape[2:], stride, dilation, padding)
    size = [(n + low + high - d * (k - 1) - 1) // s + 1 for n, k, s, d, (low, high) in axes]
    y = np.zeros((len(x), len(w), *size), np.result_type(x, w, float))
    for tap, at_x, at_y in _taps(x.shape[2:], w.shape[2:], size, stride, padding, dilation, padding_mode):
        cells, matrices = x[at_x].astype(y.dtype), w[tap].reshape(groups, -1, w.shape[1]).astype(y.dtype)
        y[at_y] += (matrices @ _by_group(cells, groups)).reshape(*y.shape[:2], *cells.shape[2:])
    return y


def causal_conv(x, w, bias, state, dy, dlast, *, segment_ids=None, lengths=None, dilation=1, silu=False):
    """y and the last state, then the gradients of x, w, the bias and the state. It goes token by token."""
    history, taps = state.shape[2], w.shape[2]
    joined = np.concatenate([state, x], 2).astype(np.result_type(x, float))
    y, last, djoined, dw, dbias = (np.zeros(a.shape, joined.dtype) for a in (x, state, joined, w, bias))
    for row in range(len(x)):
        start, length = 0, x.shape[2] if lengths is None else lengths[row]
        for t in range(length):
            if segment_ids is not None and t and segment_ids[row][t] != segment_ids[row][t - 1]:
                start = history + t  # of the document, in `joined`
            read = [j for j in range(taps) if t + j * dilation >= start]
            places = [t + j * dilation for j in read]
            inputs, weights = joined[row][:, places], w[:, 0, read]
            z = bias + (weights * inputs).sum(1)
            gate = 1 / (1 + np.exp(-z)) if silu else 1
            y[row, :, t], dz = z * gate, dy[row, :, t] * (gate + z * gate * (1 - gate) if silu else 1)
            djoined[row][:, places] += weights * dz[:, None]
            dw[:, 0, read] += inputs * dz[:, None]
            dbias += dz
        for place in range(max(length, start), length + history):
            last[row, :, place - length] = joined[row, :, place]
            djoined[row, :, place] += dlast[row, :, place - length]
    return y, last, djoined[..., history:], dw, dbias, djoined[..., :history]


def conv_grads(x, w, dy, *, stride, padding, dilation, groups, padding_mode="zeros"):
    """dx, which is the transposed convolution of dy, and dw."""
    dx, dw = (np.zeros(array.shape, np.result_type(array, dy, float)) for array in (x, w))
    for tap, at_x, at_y in _taps(
        x.shape[2:], w.shape[2:], dy.shape[2:], stride, padding, dilation, padding_mode
    ):
        cells, matrices = x[at_x].astype(dw.dtype), w[tap].reshape(groups, -1, w.shape[1]).astype(dx.dtype)
        part = _by_group(dy[at_y].astype(dx.dtype), groups)
        dw[tap] = (part @ _by_group(cells, groups).mT).sum(0).reshape(w.shape[:2])
        if padding_mode == "zeros":
            dx[at_x] += (matrices.mT @ part).reshape(cells.shape)
        else:  # a cell may be read twice
            np.add.at(dx, at_x, (matrices.mT @ part).reshape(cells.shape))
    return dx, dw


def batch_norm(x, scale, bias, dy, mask=True, eps=1e-5):
    """y, (mean, var), (dx, dscale, dbias), by each channel's Jacobian: (I - (1 + u uᵀ) / n) / std."""
    mask = np.broadcast_to(mask, x.shape)
    y, dx = np.zeros(x.shape), np.zeros(x.shape)
    mean, var, dscale, dbias = np.zeros((4, x.shape[1]))
    for c in range(x.shape[1]):
        real = mask[:, c]
        values, cotangent = x[:, c][real].astype(float), dy[:, c][real].astype(float)
        mean[c], var[c] = values.mean(), values.var()
        unit = (values - mean[c]) / np.sqrt(var[c] + eps)
        pulled = (cotangent - (cotangent.sum() + (cotangent @ unit) * unit) / len(unit)) / np.sqrt(
            var[c] + eps
        )
        y[:, c][real], dx[:, c][real] = unit * scale[c] + bias[c], scale[c] * pulled
        dscale[c], dbias[c] = cotangent @ unit, cotangent.sum()
    return y, (mean, var), (dx, dscale, dbias)


def cross_entropy(p, target, weight=1.0, pos_weight=1.0):
    return -weight * (pos_weight * target * np.log(p) + (1 - target) * np.log(1 - p))


def complex_step(function, arguments, index):
    """An elementwise function's derivative in one argument, exact to rounding."""
    return function(*(a + 1e-30j * (i == index) for i, a in enumerate(arguments))).imag / 1e-30


def sliding_cells(size, window, stride, padding, dilation=1, ceil_mode=False):
    """Along one axis, the cells of each window. Those outside `range(size)` are padding."""
    (low, high), windows = padding, []
    for start in itertools.count(-low, stride):
        cells = range(start, start + dilation * window, dilation)
        hangs_over = cells[-1] - (size + high - 1)
        if hangs_over > 0 and not (ceil_mode and hangs_over < stride and start < size):
            return windows
        windows.append([cell for cell in cells if cell < size + high])


def adaptive_cells(size, outputs):
    q = np.arange(size)
    return [q[(p * size < (q + 1) * outputs) & (q * outputs < (p + 1) * size)] for p in range(outputs)]


def pool(x, dy, windows, kind, count_include_pad=True):
    """y and dx, from each axis's windows."""
    images, size = x.reshape(-1, np.prod(x.shape[2:])).astype(float), x.shape[2:]
    y, dx = np.zeros((len(images), *dy.shape[2:])), np.zeros(images.shape)
    cotangents, every = dy.reshape(y.shape).astype(float), np.arange(len(images))
    for at in np.ndindex(*dy.shape[2:]):
        padded = [axis[p] for axis, p in zip(windows, at)]
        real = [[q for q in cells if 0 <= q < n] for cells, n in zip(padded, size)]
        cells = np.ravel_multi_index(np.ix_(*real), size).ravel()
        values, cotangent = images[:, cells], cotangents[:, *at]
        if kind == "max":  # the last NaN, or else the first of the largest
            last_nan = len(cells) - 1 - np.isnan(values)[:, ::-1].argmax(1)
            winner = np.where(np.isnan(values).any(1), last_nan, values.argmax(1))
            y[:, *at] = values[every, winner]
            dx[every, cells[winner]] += cotangent
        else:
            count = np.prod(list(map(len, padded))) if count_include_pad else len(cells)
            y[:, *at] = values.sum(1) / count
            dx[:, cells] += cotangent[:, None] / count
    return y.reshape(dy.shape), dx.reshape(x.shape)


def _filter(distance, method, slope):
    d = np.abs(distance)
    if method == "linear":
        return np.maximum(1 - d, 0)
    near, far = np.polyval([slope + 2, -slope - 3, 0, 1], d), slope * np.polyval([1, -5, 8, -4], d)
    return np.select([d < 1, d < 2], [near, far])


def resize_matrix(size, outputs, method, align_corners=False, antialias=False):
    """`(outputs, size)`: one axis's weights."""
    matrix = np.zeros((outputs, size))
    spacing = (size - 1) / max(outputs - 1, 1) if align_corners else size / outputs
    for p, row in enumerate(matrix):
        centre = p * spacing if align_corners else (p + 0.5) * spacing - 0.5
        if method.startswith("nearest"):  # PyTorch finds the cell in float32
            place = np.float32(p + 0.5 * (method == "nearest_exact")) * np.float32(spacing)
            row[min(int(place), size - 1)] = 1
        elif antialias:
            row += _filter((np.arange(size) - centre) / max(spacing, 1), method, -0.5)
        else:
            cells = np.arange(int(centre) - 3, int(centre) + 4)
            np.add.at(row, cells.clip(0, size - 1), _filter(cells - centre, method, -0.75))
    return matrix / matrix.sum(1, keepdims=True)


def group_norm(x, groups, scale, bias, dy, mask=True):
    """y and (dx, dscale, dbias). Each group of each example is one channel of a batch norm."""
    mask, per_channel = np.broadcast_to(mask, x.shape), (-1, *[1] * (x.ndim - 2))
    scale, bias, others = scale.reshape(per_channel), bias.reshape(per_channel), (0, *range(2, x.ndim))
    rows, d_unit, real = (array.reshape(1, len(x) * groups, -1) for array in (x, dy * scale, mask))
    unit, _, (dx, _, _) = batch_norm(rows, np.ones(x.size), np.zeros(x.size), d_unit, real)
    unit, dy = unit.reshape(x.shape), dy * mask
    return (unit * scale + bias) * mask, (dx.reshape(x.shape), (dy * unit).sum(others), dy.sum(others))


def _mirrored(place, low, high):
    """A place between two mirrors, and whether it faces backwards."""
    if low == high:
        return np.full_like(place, low), np.zeros(place.shape, bool)
    flips, rest = np.divmod(np.abs(place - low), high - low)
    return np.where(flips % 2, high - rest, low + rest), (flips % 2 == 1) != (place < low)


def sample_matrices(coordinates, size, method, padding_mode, align_corners, normalised):
    """Along one axis, `(..., size)`: each cell's weight at each point, and its derivative."""
    rate = (size - align_corners) / 2 if normalised else 1
    place = coordinates * rate + (size - 1) / 2 if normalised else coordinates
    mirrors = (0, size - 1) if align_corners else (-0.5, size - 0.5)

    def padded(place):
        place, backwards = _mirrored(place, *mirrors) if padding_mode == "reflection" else (place, False)
        if padding_mode == "zeros":
            return place, 1
        return place.clip(0, size - 1), np.where(backwards, -1, 1) * ((place > 0) & (place < size - 1))

    place, sign = (place, 1) if method == "cubic" else padded(place)
    weights, slopes = np.zeros((2, *place.shape, size))
    for offset in {"nearest": [0], "linear": [0, 1], "cubic": [-1, 0, 1, 2]}[method]:
        cell = (np.round(place) if method == "nearest" else np.floor(place)) + offset
        distance = (place - cell + 1e-30j) * (-1 if offset > 0 else 1)  # a complex step, for the slope
        cubic = [1.25, -2.25, 0, 1] if offset in (0, 1) else [-0.75, 3.75, -6, 3]
        weight = np.polyval({"nearest": [1], "linear": [-1, 1], "cubic": cubic}[method], distance)
        hit = (padded(cell)[0] if method == "cubic" else cell)[..., None] == np.arange(size)
        weights += hit * weight.real[..., None]
        slopes += hit * (weight.imag / 1e-30 * sign * rate)[..., None]
    return weights, slopes


def grid_sample(x, grid, dy, method="linear", padding_mode="zeros", align_corners=False, normalised=True):
    """y, dx and dgrid, by a dense matrix for each axis."""
    points, cotangent = grid.reshape(len(x), -1, grid.shape[-1]), dy.reshape(*dy.shape[:2], -1)
    options = method, padding_mode, align_corners, normalised
    axes = [sample_matrices(points[..., -1 - a], n, *options) for a, n in enumerate(x.shape[2:])]

    def matrix(sloped=None):
        total = np.ones((*points.shape[:2], 1))
        for axis, own in enumerate(axes):
            total = (total[..., None] * own[axis == sloped][..., None, :]).reshape(*points.shape[:2], -1)
        return total

    images = x.reshape(*x.shape[:2], -1)
    dgrid = [((images @ matrix(axis).mT) * cotangent).sum(1) for axis in reversed(range(len(axes)))]
    y, dx = images @ matrix().mT, cotangent @ matrix()
    return y.reshape(dy.shape), dx.reshape(x.shape), np.stack(dgrid, -1).reshape(grid.shape)


def unfold(x, dy, window, *, stride, padding, dilation):
    """y and dx, which is the fold of dy."""
    dy = dy.reshape(*x.shape[:2], *window, *dy.shape[2:])
    size, y, dx = dy.shape[x.ndim :], np.zeros(dy.shape), np.zeros(x.shape)
    for (_, *tap), at_x, at_y in _taps(x.shape[2:], window, size, stride, padding, dilation, "zeros"):
        y[:, :, *tap][at_y] = x[at_x]
        dx[at_x] += dy[:, :, *tap][at_y]
    return y.reshape(len(x), -1, *size), dx


def max_unpool(y, indices, dx):
    """x and dy."""
    x, dy = np.zeros(dx.shape), np.zeros(y.shape)
    for image in np.ndindex(y.shape[:2]):
        for cell, place in {cell: place for place, cell in enumerate(indices[image].flat)}.items():
            x[image].flat[cell], dy[image].flat[place] = y[image].flat[place], dx[image].flat[cell]
    return x, dy


def _read_linearly(image, places, dy):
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
        samples, dimage, dplaces = _read_linearly(x[n], places.clip(0, size - 1), spread)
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
        samples, dimage, doffset[n, moves] = _read_linearly(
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
        samples, dimage, dplaces = _read_linearly(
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
