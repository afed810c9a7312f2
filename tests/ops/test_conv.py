"""The convolutions against the naive reference."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import reference
from handgrad import ops
from support import assert_close, normal, random_conv, value_and_grads

pytestmark = pytest.mark.usefixtures("x64")


@pytest.mark.parametrize("seed", range(32))
def test_random_layers_match_the_reference(seed, platform):
    seed += {"cpu": 0, "gpu": 32, "tpu": 64}[platform]
    case = random_conv(seed)
    options = {
        **case.options,
        "padding_mode": ["zeros", "zeros", "reflect", "replicate", "circular"][seed % 5],
    }
    y = reference.conv(case.x, case.w, **options)
    dy, bias = normal(seed + 1, y.shape, y.shape[1])
    dx, dw = reference.conv_grads(case.x, case.w, dy, **options)
    spatial = tuple(range(2, y.ndim))
    options["layout"] = ["channels_first", "channels_last"][seed % 2]

    def laid_out(array):
        return np.moveaxis(array, 1, -1) if seed % 2 else array

    found = value_and_grads(
        functools.partial(ops.conv, **options), (laid_out(case.x), case.w, bias), laid_out(dy)
    )
    expected = laid_out(y + np.expand_dims(bias, (0, *spatial))), laid_out(dx), dw, dy.sum((0, *spatial))
    assert_close(found, expected)
    transposed = functools.partial(ops.conv_transpose, output_size=case.x.shape[2:], **options)
    assert_close(
        value_and_grads(transposed, (laid_out(dy), case.w), laid_out(case.x)), [*map(laid_out, (dx, y)), dw]
    )
    assert_close(ops.conv_weight_grad(laid_out(case.x), laid_out(dy), case.w.shape[2:], **options), dw)


@pytest.mark.parametrize("padding", ["same", "same_lower"])
@pytest.mark.parametrize(
    ("size", "kernel", "stride", "dilation"), [(7, 4, 1, 1), (8, 3, 2, 2), (7, 1, 3, 1), (9, 4, 2, 1)]
)
def test_same_padding(padding, size, kernel, stride, dilation):
    x, w = normal(0, (2, 2, size), (3, 2, kernel))
    pairs = jax.lax.padtype_to_pads([size], [dilation * (kernel - 1) + 1], [stride], padding.upper())
    options = {"stride": [stride], "dilation": [dilation], "groups": 1}
    y = reference.conv(x, w, padding=pairs, **options)
    assert y.shape[-1] == -(-size // stride)
    assert_close(ops.conv(x, w, padding=padding, **options), y)
    dx, _ = reference.conv_grads(x, w, y, padding=pairs, **options)
    assert_close(ops.conv_transpose(y, w, padding=padding, output_size=size, **options), dx)
    assert ops.conv_transpose(y, w, padding=padding, **options).shape[-1] == y.shape[-1] * stride


@pytest.mark.parametrize("extra", [0, 1, 2])
def test_output_padding_may_exceed_the_stride_below_the_dilation(extra):
    dy, w = normal(0, (2, 3, 4), (3, 2, 3))
    options = {"stride": [2], "padding": [(1, 2)], "dilation": [3], "groups": 1}
    expected, _ = reference.conv_grads(np.zeros((2, 2, 10 + extra)), w, dy, **options)
    assert_close(ops.conv_transpose(dy, w, output_padding=extra, **options), expected)


@pytest.mark.parametrize("name", ["HWIO", "ihwo", "HWOI", "WHIO"])
def test_kernel_layouts(name):
    x, w, dy = normal(0, (2, 4, 5, 6), (6, 2, 2, 3), (2, 6, 4, 4))
    order, transposed_order = (
        [letters.index(letter) for letter in name.upper()] for letters in ("OIHW", "IOHW")
    )
    named = {"groups": 2, "kernel_layout": name}
    assert_close(ops.conv(x, w.transpose(order), **named), ops.conv(x, w, groups=2))
    assert_close(
        ops.conv_transpose(dy, w.transpose(transposed_order), **named), ops.conv_transpose(dy, w, groups=2)
    )
    dw = ops.conv_weight_grad(x, dy, (2, 3), groups=2)
    assert_close(ops.conv_weight_grad(x, dy, (2, 3), **named), dw.transpose(order))


@pytest.mark.parametrize("layout", ["NCL", "nlc", "NWC", "CL", "WC", "NHWC", "CHW", "HWC", "NCDHW", "DHWC"])
def test_spelled_layouts(layout):
    letters = layout.upper()
    spatial = letters.replace("N", "").replace("C", "")
    x, w = normal(0, (1, 2, *(4, 5, 6)[: len(spatial)]), (3, 2, *(2,) * len(spatial)))

    def laid_out(array):
        return np.einsum(f"NC{spatial}->{letters}", array)

    y = ops.conv(x, w)
    assert_close(ops.conv(laid_out(x), w, layout=layout), laid_out(y))
    assert_close(
        ops.conv_weight_grad(laid_out(x), laid_out(y), 2, layout=layout), ops.conv_weight_grad(x, y, 2)
    )


def test_options_as_people_type_them():
    x, w = normal(0, (2, 2, 6, 6), (3, 2, 3, 3))
    expected = ops.conv(x, w, stride=(2, 2), padding=((1, 1), (1, 1)))
    for stride, padding in [(np.int64(2), [1]), ([2], [(1, 1)]), (np.array([2, 2]), [1, [1, 1]])]:
        found = ops.conv(x, w, stride=stride, padding=padding, layout="Channels_First", precision="HIGHEST")
        assert_close(found, expected)
    assert_close(ops.conv(x[0], w, stride=2, padding=1), expected[0])
    assert_close(
        ops.conv(x[..., 0], w[..., 0], padding=(2, 0)), ops.conv(x[..., 0], w[..., 0], padding="Causal")
    )


def test_complex_numbers():
    case = random_conv(3, rank=2)
    x, w = case.x * (1 + 2j) + 1j, case.w * (2 - 1j) + 1
    y = reference.conv(x, w, **case.options)
    found = value_and_grads(functools.partial(ops.conv, **case.options), (x, w), y)
    assert_close(found, (y, reference.conv_grads(x, w, y, **case.options)))


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_16_bit_inputs_accumulate_in_float32(dtype):
    x, w, bias = jnp.ones((1, 1, 5000), dtype), jnp.ones((1, 1, 1), "float32"), jnp.zeros(1, "float32")
    y, (dx, dw, dbias) = value_and_grads(functools.partial(ops.conv, dtype=dtype), (x, w, bias), x)
    assert (y.dtype, dx.dtype, dw.dtype, dbias.dtype) == (dtype, dtype, "float32", "float32")
    assert_close((dw.ravel(), dbias), [np.array([5000.0])] * 2, jnp.finfo(dtype).eps)
    assert_close(ops.conv(x, x).item(), 5000, jnp.finfo(dtype).eps)


def test_mixed_inputs_promote():
    w = jnp.ones((1, 1, 2), "float32")
    assert ops.conv(jnp.ones((1, 3), "bfloat16"), w).dtype == "float32"
    assert ops.conv(jnp.ones((1, 3), "float16"), w.astype("float16"), w[0, 0, :1]).dtype == "float32"
    assert ops.conv(jnp.full((1, 2), 200, "uint8"), w).tolist() == [[400]]


@pytest.mark.parametrize("operator", [ops.conv, ops.conv_transpose])
@pytest.mark.parametrize("padding_mode", ["zeros", "reflect"])
def test_empty_batch(operator, padding_mode):
    x, w, bias = normal(0, (0, 4, 5), (4, 2, 3), 4)
    function = functools.partial(operator, groups=2, padding=1, padding_mode=padding_mode)
    assert_close(value_and_grads(function, (x, w, bias), x), (x, x, 0 * w, 0 * bias))


def test_precision_is_read_while_tracing():
    x, w = normal(0, (1, 2, 5), (2, 2, 3))
    for setting in ("default", "highest"):
        with jax.default_matmul_precision(setting):
            traced = jax.jit(ops.conv).trace(x, w)
        assert ("HIGHEST" in traced.lower(lowering_platforms=("tpu",)).as_text()) == (setting == "highest")


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("kernel_layout", [None, "HWIO"])
def test_folded_batch_norm_equals_the_two_layers(transposed, kernel_layout):
    operator, shape = (ops.conv_transpose, (4, 3, 2, 3)) if transposed else (ops.conv, (6, 2, 2, 3))
    x, w, *vectors = normal(0, (2, 4, 5, 5), shape, 6, 6, 6, 6, 6)
    w = np.einsum("IOHW->HWIO" if transposed else "OIHW->HWIO", w) if kernel_layout else w
    options = {"groups": 2, "kernel_layout": kernel_layout}

    def layered(w, bias, scale, shift, mean, root):
        stats = ops.BatchNormStats(mean, root**2)
        return ops.batch_norm(operator(x, w, bias, **options), scale, shift, stats, training=False)[0]

    def folded(w, bias, scale, shift, mean, root):
        stats = ops.BatchNormStats(mean, root**2)
        return operator(
            x, *ops.fold_batch_norm(w, bias, scale, shift, stats, transposed=transposed, **options), **options
        )

    (dy,) = normal(1, layered(w, *vectors).shape)
    assert_close(value_and_grads(folded, (w, *vectors), dy), value_and_grads(layered, (w, *vectors), dy))
    assert_close(folded(w, None, None, None, *vectors[3:]), layered(w, None, None, None, *vectors[3:]))
