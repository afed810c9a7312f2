"""Every method, on every drawn norm, against the reference."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import reference
from every_method import assert_within, each_way, log_uniform
from handgrad import ops

# The ranges of the batch, the channels and each spatial axis.
SHAPES = {
    "vectors": [(8, 600), (2, 300)],
    "signal": [(2, 9), (2, 40), (20, 3000)],
    "image": [(2, 17), (2, 64), (5, 60), (5, 60)],
    "wide image": [(2, 9), (256, 400), (3, 9), (3, 9)],
    "volume": [(2, 4), (2, 12), (3, 20), (3, 20), (3, 20)],
}


@pytest.mark.drawn
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("operator", ["batch", "synced", "group"])
@pytest.mark.parametrize("name", SHAPES)
def test_a_norm(name, operator, dtype, number, rng):
    shape = [log_uniform(rng, *each) for each in SHAPES[name]]
    groups, peers = log_uniform(rng, 1, 8), int(rng.choice([2, 3, 7, 33]))
    if operator == "group":
        shape[1] = groups * max(shape[1] // groups, 1 if len(shape) > 2 else 8)
    if operator == "synced":
        shape[0] = peers * max(shape[0] // peers, 1)
    means = [0, 3, 1e4] if dtype == "float32" else [0, 3, 20]
    x = (rng.standard_normal(shape) + rng.choice(means)) * 10.0 ** rng.integers(-1, 6)
    x, (scale, bias) = x.astype(jnp.dtype(dtype)), rng.standard_normal((2, shape[1]), np.float32)
    mask = rng.random([shape[0], 1, *shape[2:]]) < 0.8 if rng.random() < 0.5 else None
    if mask is not None:
        mask.reshape(len(mask), -1)[:, :4] = True
    last, real = rng.random() < 0.5, True if mask is None else mask

    def exact(dy):
        if operator == "group":
            return reference.group_norm(x, groups, scale, bias, dy.astype(float), real)
        return reference.batch_norm(x, scale, bias, dy, real)[::2]

    def norm(x, scale, bias, mask):
        options = {"mask": mask, "layout": "channels_last" if last else "channels_first"}
        if operator == "group":
            return ops.group_norm(x, groups, scale, bias, **options)
        axis_name = "peers" if operator == "synced" else None
        return ops.sync_batch_norm(x, scale, bias, training=True, axis_name=axis_name, **options)[0]

    def whole(x, scale, bias):
        images = jax.tree.map(lambda a: jnp.moveaxis(a, 1, -1) if last else a, (x, mask))
        if operator == "synced":
            parts = jax.tree.map(lambda a: a.reshape(peers, -1, *a.shape[1:]), images)
            y = jax.vmap(norm, (0, None, None, 0), axis_name="peers")(parts[0], scale, bias, parts[1])
        else:
            y = norm(images[0], scale, bias, images[1])
        y = y.reshape(images[0].shape)
        return jnp.moveaxis(y, -1, 1) if last else y

    def run(x, scale, bias, dy):
        y, pullback = jax.vjp(whole, x, scale, bias)
        return y, *pullback(dy)

    noise = rng.standard_normal(shape)
    dy = (noise + rng.integers(2) * (exact(noise)[0] + 1)).astype(x.dtype)  # a loss's follows the result
    expected = jax.tree.leaves(exact(dy))
    for way, program in each_way(run, x, scale, bias, dy, by_platform=False):
        for found, wanted in zip(program(x, scale, bias, dy), expected):
            rounding = 2e-5 if found.dtype == "float32" else float(jnp.finfo(dtype).eps)
            # A parameter's gradient sums terms of size 1, which may happen to cancel.
            size = np.abs(wanted).max(initial=np.sqrt(x.size / shape[1]) if wanted.ndim == 1 else 0)
            assert_within(found, wanted, rounding * size, f"{shape}, {way}")
