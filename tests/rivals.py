"""Compares values, gradients and double gradients with a library whose `grad` works like PyTorch's."""

import jax
import jax.numpy as jnp

from support import assert_close, normal


def assert_parity(ours, theirs, arrays, tensor, grad, order=2):
    shape = jax.eval_shape(ours, *arrays).shape
    cotangent, *directions = normal(1, shape, *(array.shape for array in arrays))
    inputs, dy = [tensor(array) for array in arrays], tensor(cotangent)
    y = theirs(*inputs)
    first = grad([(y * dy).sum()], inputs, create_graph=order > 1)
    expected = [y, *first]
    if order > 1:
        total = sum((gradient * tensor(direction)).sum() for gradient, direction in zip(first, directions))
        expected += grad([total], [*inputs, dy], allow_unused=True)

    def first_order(*arguments):
        y, pullback = jax.vjp(ours, *arguments[:-1])
        gradients = pullback(arguments[-1])
        return sum(map(jnp.vdot, gradients, directions)), [y, *gradients]

    second, found = jax.jit(jax.grad(first_order, range(len(arrays) + 1), has_aux=True))(*arrays, cotangent)
    for mine, other in zip([*found, *second], expected):
        assert_close(mine, 0 * mine if other is None else other.detach().numpy(), 1e-9)
