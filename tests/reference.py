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
