"""Unchanged Flax and Equinox models through `accelerate`, and the porting table's recipes for them."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from flax import nnx

from handgrad import ops
from support import assert_close, normal

(X,) = normal(0, (2, 6, 6, 4), dtype="float32")
KEY = jax.random.key(0)
LAST = {"layout": "channels_last"}


def assert_accelerated(loss, model, value_and_grad=jax.value_and_grad, jit=jax.jit):
    assert "conv_general_dilated[" not in str(jax.make_jaxpr(lambda: ops.accelerate(loss)(model))())
    expected = jit(value_and_grad(loss))(model)
    assert_close(jit(value_and_grad(ops.accelerate(loss)))(model), expected, 1e-5)
    assert_close(jit(ops.accelerate(value_and_grad(loss)))(model), expected, 1e-5)


def test_linen_model():
    layers = [
        nn.Conv(8, (3, 3), 2),
        nn.tanh,
        nn.Conv(8, (3, 3), feature_group_count=8),
        nn.ConvTranspose(3, (4, 4), (2, 2)),
    ]
    model = nn.Sequential(layers)
    assert_accelerated(lambda params: jnp.sin(model.apply(params, X)).sum(), model.init(KEY, X))


def test_linen_hook():
    stock, hooked = (
        nn.Conv(6, (3, 2), 2, "CIRCULAR", **hook)
        for hook in ({}, {"conv_general_dilated": ops.conv_general_dilated})
    )
    params = stock.init(KEY, X)
    found, expected = (
        jax.value_and_grad(lambda p, m=m: jnp.sin(m.apply(p, X)).sum())(params) for m in (hooked, stock)
    )
    assert_close(found, expected, 1e-5)


def nnx_model(norm):
    rngs = nnx.Rngs(0)
    middle = [nnx.BatchNorm(8, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)] if norm else []
    return nnx.Sequential(
        nnx.Conv(4, 8, (3, 3), rngs=rngs), *middle, nnx.ConvTranspose(8, 3, (4, 4), (2, 2), rngs=rngs)
    )


def test_nnx_model():
    assert_accelerated(lambda model: jnp.sin(model(X)).sum(), nnx_model(norm=False))


def test_nnx_state_is_updated_in_place():
    def loss(model):
        return jnp.sin(model(X)).sum()

    stock, accelerated = nnx_model(norm=True), nnx_model(norm=True)
    assert_close(ops.accelerate(accelerated)(X), stock(X), 1e-5)
    found = nnx.jit(nnx.value_and_grad(ops.accelerate(loss)))(accelerated)
    assert_close(found, nnx.jit(nnx.value_and_grad(loss))(stock), 1e-4)
    assert_close(
        *(nnx.state(model, nnx.BatchStat, nnx.RngCount, ...)[:2] for model in (accelerated, stock)), 1e-5
    )


def test_equinox_model():
    layers = [
        eqx.nn.Conv2d(4, 8, 3, groups=2, key=KEY),
        eqx.nn.Lambda(jnp.tanh),
        eqx.nn.ConvTranspose2d(8, 3, 4, 2, 1, key=KEY),
    ]

    def loss(model):
        return jnp.sin(jax.vmap(model)(X.transpose(0, 3, 1, 2))).sum()

    assert_accelerated(loss, eqx.nn.Sequential(layers), eqx.filter_value_and_grad, eqx.filter_jit)


def test_flax_conv_and_batch_norm_recipes():
    y, variables = nn.Conv(6, (4, 3), 2, feature_group_count=2).init_with_output(KEY, X)
    kernel = variables["params"]["kernel"]
    assert_close(
        ops.conv(X, kernel, stride=2, padding="same", groups=2, kernel_layout="HWIO", **LAST), y, 1e-5
    )
    norm = nn.BatchNorm(use_running_average=False, momentum=0.8)
    expected = norm.apply(norm.init(KEY, X), X, mutable="batch_stats")
    assert_close(
        ops.batch_norm(X, stats=ops.BatchNormStats.init(4), training=True, decay=0.8, **LAST), expected, 1e-5
    )


@pytest.mark.parametrize(
    ("k", "stride", "padding", "options"),
    [
        (3, 2, [(2, 1)] * 2, {"padding": [(0, 1)]}),
        (2, 3, "VALID", {"output_padding": 1}),
        (3, 2, "VALID", {}),
        (3, 2, "SAME", {"padding": "same"}),
        (4, 2, "SAME", {"padding": "same"}),
    ],
)
@pytest.mark.parametrize("transpose_kernel", [False, True])
def test_flax_transposed_recipes(k, stride, padding, options, transpose_kernel):
    layer = nn.ConvTranspose(3, (k, k), (stride, stride), padding, transpose_kernel=transpose_kernel)
    y, variables = layer.init_with_output(KEY, X)
    kernel = variables["params"]["kernel"]
    kernel, order = (kernel, "HWOI") if transpose_kernel else (kernel[::-1, ::-1], "HWIO")
    assert_close(
        ops.conv_transpose(X, kernel, stride=stride, kernel_layout=order, **options, **LAST), y, 1e-5
    )


def test_equinox_recipes():
    x = X[0].T
    layer = eqx.nn.Conv2d(4, 6, 3, 2, 1, groups=2, key=KEY)
    assert_close(ops.conv(x, layer.weight, layer.bias.ravel(), stride=2, padding=1, groups=2), layer(x), 1e-5)
    layer = eqx.nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2, key=KEY)
    weight = layer.weight[..., ::-1, ::-1].reshape(2, 3, 2, 3, 3).swapaxes(1, 2).reshape(4, 3, 3, 3)
    found = ops.conv_transpose(x, weight, layer.bias.ravel(), stride=2, padding=1, output_padding=1, groups=2)
    assert_close(found, layer(x), 1e-5)
