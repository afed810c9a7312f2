"""`conv_batch_norm` against the float64 reference, and against the two calls that it stands for."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import reference
from handgrad import ops
from support import assert_close, derivatives, normal, plain_batch_norm

pytestmark = pytest.mark.usefixtures("x64")
fused = functools.partial(ops.conv_batch_norm, training=True)
POINTWISE = {"stride": [1], "padding": [(0, 0)], "dilation": [1], "groups": 1}


def expected(x, w, scale, bias, dy, mask=True, **options):
    x, w, options = x.astype(float), w.astype(float), POINTWISE | options
    y, _, (dz, *others) = reference.batch_norm(reference.conv(x, w, **options), scale, bias, dy, mask)
    return y, *reference.conv_grads(x, w, dz, **options), *others


@pytest.mark.parametrize(
    ("kernel", "options", "mask"),
    [
        (1, {}, None),
        (1, {"stride": [2]}, (3, 1, 1)),
        (1, {}, (3, 1, 6)),
        (1, {}, (1, 8, 6)),
        (1, {"padding": [(1, 0)]}, None),
        (1, {"groups": 2}, None),
        (3, {"dilation": [2], "padding": [(2, 2)], "padding_mode": "reflect"}, None),
    ],
)
def test_options_match_the_reference(kernel, options, mask):
    x, w, scale, bias = normal(0, (3, 2, 6), (8, 2 // options.get("groups", 1), kernel), 8, 8)
    mask = mask and np.resize([True, False, True, True], mask)
    z = reference.conv(x, w, **POINTWISE | options)
    (dy,) = normal(1, z.shape)

    def ours(*arrays):
        return fused(*arrays, ops.BatchNormStats(bias, scale), mask=mask, decay=0.75, **options)

    y, pullback, stats = jax.vjp(ours, x, w, scale, bias, has_aux=True)
    real = True if mask is None else mask
    assert_close((y, pullback(dy)), expected(x, w, scale, bias, dy, real, **options), 1e-9)
    moments = reference.batch_norm(z, scale, bias, dy, real)[1]
    assert_close(stats, [0.75 * old + 0.25 * new for old, new in zip((bias, scale), moments)])


def test_inference_and_one_example():
    x, w, mean, root = normal(0, (2, 5, 3), (8, 2, 1, 1), 8, 8)
    stats, z = ops.BatchNormStats(mean, root**2), ops.conv(x, w)
    for training in (False, True):
        found = ops.conv_batch_norm(x, w, stats=stats, training=training, unbiased=True)
        assert_close(found, ops.batch_norm(z, stats=stats, training=training, unbiased=True, layout="CHW"))


def hard(x, w):
    yield x + 100, w
    yield x + 1e3 * (np.arange(x.size) == 0).reshape(x.shape), w
    yield x[:, :1] + 0.01 * x, w - w.mean(1, keepdims=True)  # correlated channels, which the filters cancel
    yield 1000 * x, w


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_it_equals_the_two_calls_on_hard_data(dtype, platform):
    x, w, noise, scale, bias = normal(0, (4, 8, 64), (32, 8, 1), (4, 32, 64), 32, 32, dtype="float32")

    def apart(x, w, *affine):
        return ops.batch_norm(ops.conv(x, w), *affine, training=True)[0]

    def together(*arrays):
        return fused(*arrays)[0]

    @functools.partial(jax.jit, static_argnums=0)
    def with_gradients(function, *arrays):
        y, pullback = jax.vjp(function, *arrays)
        return y, pullback(y + 1 + noise.astype(y.dtype))

    for pair in hard(x, w):
        arrays = *(array.astype(jnp.dtype(dtype)) for array in pair), scale, bias
        assert_close(with_gradients(together, *arrays), with_gradients(apart, *arrays), 0)


@pytest.mark.parametrize(("kind", "modes"), [("shard_map", "r"), ("vmap", "rr"), ("vmap", "fr")])
def test_uneven_and_empty_devices(kind, modes):
    mask = np.array([[1, 1, 1], [1, 0, 0], [0, 0, 0], [0, 1, 1]], bool)
    x, *shared = normal(0, (4, 3, 2, 2), (1, 2, 4), 4, 4)

    def one(x, mask, *shared):
        return jnp.sin(fused(x, *shared, mask=mask, axis_name="d", layout="NLC", kernel_layout="LIO")[0])

    def ours(x, *shared):
        if kind == "vmap":
            return jax.vmap(one, (0, 0, None, None, None), axis_name="d")(x, mask, *shared)
        specs = {"in_specs": (P("d"), P("d"), P(), P(), P()), "out_specs": P("d")}
        y = jax.shard_map(one, mesh=Mesh(jax.devices(), "d"), **specs)(
            x.reshape(12, 2, 2), mask.ravel(), *shared
        )
        return y.reshape(4, 3, 2, 4)

    def plain(x, w, *affine):
        return jnp.sin(plain_batch_norm(x @ w[0], *affine, mask[..., None, None]))

    assert_close(derivatives(ours, modes)(x, *shared), derivatives(plain, modes)(x, *shared), 1e-9)
