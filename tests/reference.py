"""Naive float64 NumPy versions of the operators, written from their definitions. Channels come first."""

import itertools

import numpy as np


def _source(index, size, mode):
    """The cell that a padded position copies, or None for a zero."""
    if 0 <= index < size:
        return index
    if mode == "reflect":
        index %= max(2 * size - 2, 1)
        return index if index < size else 2 * size - 2 - index
    return {"zeros": None, "replicate": min(max(index, 0), size - 1), "circular": index % size}[mode]


def _terms(x_shape, w_shape, out_size, stride, padding, dilation, groups, padding_mode):
    """Yields indices into x, w and y: the `(N, I)`, `(O, I)` and `(N, O)` blocks that meet in one product."""
    inputs, outputs = w_shape[1], w_shape[0] // groups
    for cell, tap in itertools.product(np.ndindex(*out_size), np.ndindex(*w_shape[2:])):
        axes = zip(cell, tap, stride, dilation, padding, x_shape[2:])
        source = [_source(p * s + k * d - low, size, padding_mode) for p, k, s, d, (low, _), size in axes]
        if None not in source:
            for group in range(groups):
                i, o = (
                    slice(group * inputs, (group + 1) * inputs),
                    slice(group * outputs, (group + 1) * outputs),
                )
                yield (slice(None), i, *source), (o, slice(None), *tap), (slice(None), o, *cell)


def conv(x, w, *, stride, padding, dilation, groups, padding_mode="zeros"):
    axes = zip(x.shape[2:], w.shape[2:], stride, dilation, padding)
    size = [(n + low + high - d * (k - 1) - 1) // s + 1 for n, k, s, d, (low, high) in axes]
    y = np.zeros((len(x), len(w), *size), np.result_type(x, w, float))
    for at_x, at_w, at_y in _terms(x.shape, w.shape, size, stride, padding, dilation, groups, padding_mode):
        y[at_y] += x[at_x] @ w[at_w].T
    return y


def conv_grads(x, w, dy, *, stride, padding, dilation, groups, padding_mode="zeros"):
    """dx, which is the transposed convolution of dy, and dw."""
    dx, dw = (np.zeros(array.shape, np.result_type(array, dy, float)) for array in (x, w))
    for at_x, at_w, at_y in _terms(
        x.shape, w.shape, dy.shape[2:], stride, padding, dilation, groups, padding_mode
    ):
        dx[at_x] += dy[at_y] @ w[at_w]
        dw[at_w] += dy[at_y].T @ x[at_x]
    return dx, dw


def batch_norm(x, scale, bias, dy, mask=True, eps=1e-5):
    """y, (mean, var), (dx, dscale, dbias), with dx from each channel's full Jacobian."""
    mask = np.broadcast_to(mask, x.shape)
    y, dx = np.zeros(x.shape), np.zeros(x.shape)
    mean, var, dscale, dbias = np.zeros((4, x.shape[1]))
    for c in range(x.shape[1]):
        real = mask[:, c]
        values, cotangent = x[:, c][real].astype(float), dy[:, c][real].astype(float)
        mean[c], var[c] = values.mean(), values.var()
        unit = (values - mean[c]) / np.sqrt(var[c] + eps)
        jacobian = (np.eye(len(unit)) - (1 + np.outer(unit, unit)) / len(unit)) / np.sqrt(var[c] + eps)
        y[:, c][real], dx[:, c][real] = unit * scale[c] + bias[c], scale[c] * cotangent @ jacobian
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
    return [
        [q for q in range(size) if p * size < (q + 1) * outputs and q * outputs < (p + 1) * size]
        for p in range(outputs)
    ]


def pool(x, dy, windows, kind, count_include_pad=True):
    """y and dx, from each axis's windows."""
    y, dx = np.zeros(dy.shape), np.zeros(x.shape)
    for at in np.ndindex(*dy.shape):
        padded = list(itertools.product(*(axis[p] for axis, p in zip(windows, at[2:]))))
        cells = [at[:2] + q for q in padded if all(0 <= i < n for i, n in zip(q, x.shape[2:]))]
        count = len(padded if count_include_pad else cells)
        if kind == "max":
            nans = [cell for cell in cells if np.isnan(x[cell])]
            cells, count = [nans[-1] if nans else max(cells, key=x.__getitem__)], 1
        for cell in cells:
            y[at] += x[cell] / count
            dx[cell] += dy[at] / count
    return y, dx


def _filter(distance, method, slope):
    d = abs(distance)
    if method == "linear" or d >= 2:
        return max(1 - d, 0)
    return np.polyval([slope + 2, -slope - 3, 0, 1] if d < 1 else slope * np.array([1, -5, 8, -4]), d)


def resize_matrix(size, outputs, method, align_corners=False, antialias=False):
    """`(outputs, size)`: one axis's weights."""
    matrix = np.zeros((outputs, size))
    spacing = (size - 1) / max(outputs - 1, 1) if align_corners else size / outputs
    for p, row in enumerate(matrix):
        centre = p * spacing if align_corners else (p + 0.5) * spacing - 0.5
        if method.startswith("nearest"):
            row[(2 * p + (method == "nearest_exact")) * size // (2 * outputs)] = 1
        elif antialias:
            row += [_filter((q - centre) / max(spacing, 1), method, -0.5) for q in range(size)]
        else:
            for q in range(-3, size + 3):
                row[min(max(q, 0), size - 1)] += _filter(q - centre, method, -0.75)
    return matrix / matrix.sum(1, keepdims=True)


def group_norm(x, groups, scale, bias, dy, mask=True):
    """y and (dx, dscale, dbias). Each group of each example is one channel of a batch norm."""
    mask, per_channel = np.broadcast_to(mask, x.shape), (-1, *[1] * (x.ndim - 2))
    scale, bias, others = scale.reshape(per_channel), bias.reshape(per_channel), (0, *range(2, x.ndim))
    rows, d_unit, real = (array.reshape(1, len(x) * groups, -1) for array in (x, dy * scale, mask))
    unit, _, (dx, _, _) = batch_norm(rows, np.ones(x.size), np.zeros(x.size), d_unit, real)
    unit, dy = unit.reshape(x.shape), dy * mask
    return (unit * scale + bias) * mask, (dx.reshape(x.shape), (dy * unit).sum(others), dy.sum(others))
