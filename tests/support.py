"""Random cases and comparisons that the test files share."""

import contextlib
import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest


def import_nnx():
    """Skips the test where Flax lags behind JAX: Flax 0.12.12's NNX does not import on JAX 0.12.2."""
    return pytest.importorskip("flax.nnx", exc_type=ImportError)


def normal(seed, *shapes, dtype=np.float64):
    rng = np.random.default_rng(seed)
    return [rng.standard_normal(shape).astype(dtype) for shape in shapes]


def assert_close(actual, expected, tolerance=1e-10):
    """Elementwise, relative to each expected array's largest value (or to 1, if that is less)."""
    actual, expected = jax.tree.leaves(actual), jax.tree.leaves(expected)
    assert len(actual) == len(expected)
    for got, want in zip(actual, expected):
        got, want = (np.asarray(array).astype(complex) for array in (got, want))
        chex.assert_shape(got, want.shape)
        bound = tolerance * np.abs(want).max(initial=1)
        np.testing.assert_allclose(got, want, rtol=0, atol=bound, equal_nan=False)


def value_and_grads(function, arguments, cotangent):
    @jax.jit
    def run(arguments, cotangent):
        value, pullback = jax.vjp(function, *arguments)
        return value, pullback(cotangent)

    return run(arguments, cotangent)


def derivatives(function, modes):
    """Differentiates once per letter of `modes` (f: forward, r: reverse), in fixed random directions."""

    def like(tree, seed):
        leaves, structure = jax.tree.flatten(tree)
        return structure.unflatten(map(jnp.asarray, normal(seed, *(leaf.shape for leaf in leaves))))

    def forward(function, seed):
        return lambda *arguments: jax.jvp(function, arguments, like(arguments, seed))[1]

    def reverse(function, seed):
        def pulled(*arguments):
            value, pullback = jax.vjp(function, *arguments)
            return pullback(like(value, seed))

        return pulled

    for seed, mode in enumerate(modes):
        function = {"f": forward, "r": reverse}[mode](function, seed)
    return jax.jit(function)


def plain_batch_norm(x, scale, bias, mask=True, eps=1e-5):
    """Channels last, for JAX to differentiate."""
    axes, mask = tuple(range(x.ndim - 1)), jnp.broadcast_to(mask, x.shape)
    centred = x - x.mean(axes, where=mask)
    return jnp.where(mask, centred / jnp.sqrt((centred**2).mean(axes, where=mask) + eps) * scale + bias, 0)


def lowered(function, *arguments, platform="cpu"):
    return jax.jit(function).trace(*arguments).lower(lowering_platforms=(platform,)).as_text()


@dataclasses.dataclass
class ConvCase:
    x: np.ndarray
    w: np.ndarray
    options: dict


def random_conv(seed, *, rank=None, groups=None, channels=None, **fixed):
    """A small channels-first convolution; keywords fix what would be drawn."""
    rng = np.random.default_rng(seed)
    rank, groups = rank or rng.integers(1, 4), groups or rng.choice([1, 1, 2, 3])
    inputs, outputs = channels or rng.integers(1, 5, 2)

    def draw(name, high):
        return [fixed.get(name) or int(n) for n in rng.integers(1, high + 1, rank)]

    kernel, stride, dilation = draw("kernel", 4 if rank < 3 else 3), draw("stride", 3), draw("dilation", 2)
    padding = [
        tuple(fixed.get("padding", int(n)) for n in rng.integers(0, 4 - rank // 2, 2)) for _ in range(rank)
    ]
    spare = rng.integers(0, [12, 7, 3][rank - 1], rank)
    size = [max(d * (k - 1) + 1 - sum(p), 1) + n for k, d, p, n in zip(kernel, dilation, padding, spare)]
    x, w = normal(seed, (rng.integers(1, 4), groups * inputs, *size), (groups * outputs, inputs, *kernel))
    return ConvCase(x, w, {"stride": stride, "padding": padding, "dilation": dilation, "groups": int(groups)})


@contextlib.contextmanager
def jax_options(options):
    before = {name: jax.config.values[name] for name in options}
    try:
        for name, value in options.items():
            jax.config.update(name, value)
        yield
    finally:
        for name, value in before.items():
            jax.config.update(name, value)


def without_llvm_passes(holds=True):
    """XLA still simplifies and fuses. The CPU's machine code says nothing of a GPU's or a TPU's methods."""
    return jax_options({"jax_disable_most_optimizations": True} if holds else {})
