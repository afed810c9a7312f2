"""The GPU's and the TPU's own convolution methods, run on the CPU. `make test-compiled` guards their cost."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import reference
from handgrad import ops
from support import assert_close, lowered, normal, value_and_grads, without_llvm_passes

pytestmark = pytest.mark.usefixtures("x64")
# The platform, a group's inputs and outputs, the kernel, and the options that lead to each method.
LAYERS = {
    "uneven padding, on x": ("cuda", 1, 9, 3, {"stride": 2, "padding": (0, 1)}),
    "uneven padding, on y": ("cuda", 3, 1, 3, {"stride": 2, "padding": (0, 1)}),
    "causal, on y": ("cuda", 3, 1, 3, {"padding": (2, 0)}),
    "padding beyond the kernel": ("cuda", 2, 2, 2, {"stride": 3, "padding": (4, 3)}),
    "stride and dilation, coprime": ("cuda", 2, 3, 3, {"stride": 2, "dilation": 3, "padding": (3, 2)}),
    "stride and dilation, with a factor": ("cuda", 2, 3, 3, {"stride": 4, "dilation": 2, "padding": (1, 2)}),
    "stride and dilation, too wide to span": (
        "cuda",
        48,
        48,
        3,
        {"stride": 2, "dilation": 5, "padding": (4, 5)},
    ),
    "stride and dilation, with a factor and more": (
        "cuda",
        2,
        3,
        2,
        {"stride": 4, "dilation": 6, "padding": (3, 2)},
    ),
    "a dilation alone": ("cuda", 2, 3, 3, {"dilation": 2, "padding": (2, 1)}),
    "tiny images, with gaps": ("cuda", 2, 3, 4, {"stride": 3, "padding": (2, 1)}),
    "tiny images, in patches": ("cuda", 2, 3, 3, {"stride": 3, "padding": (0, 0)}),
    "strided depthwise": ("cuda", 1, 1, 5, {"stride": 2, "padding": (3, 2), "groups": 3}),
    "narrow groups, in one block": ("tpu", 2, 3, 3, {"stride": 2, "padding": (1, 1), "groups": 4}),
    "narrow groups, in several": ("tpu", 60, 2, 2, {"padding": (1, 0), "groups": 4}),
}


def on(platform, function):
    """`function` as it is lowered for another platform."""

    def run(*arrays):
        unchecked = [jax.export.DisabledSafetyCheck.platform()]
        exported = jax.export.export(jax.jit(function), platforms=[platform], disabled_checks=unchecked)
        return exported(*arrays).call(*arrays)

    return run


@pytest.mark.parametrize("name", LAYERS)
def test_a_method_matches_the_reference(name):
    platform, inputs, outputs, kernel, given = LAYERS[name]
    given = {"stride": 1, "dilation": 1, "groups": 1} | given
    groups = given.pop("groups")
    options = {key: [value] * 2 for key, value in given.items()} | {"groups": groups}
    x, w = normal(0, (3, groups * inputs, 8, 7), (groups * outputs, inputs, kernel, kernel))
    y = reference.conv(x, w, **options)
    (dy,) = normal(1, y.shape)
    found = on(platform, functools.partial(value_and_grads, functools.partial(ops.conv, **options)))(
        (x, w), dy
    )
    assert_close(found, (y, reference.conv_grads(x, w, dy, **options)))


@pytest.mark.parametrize("size", [(3,), (3, 2), (2, 1, 3)])
def test_a_window_that_is_the_whole_input(size):
    ones = [1] * len(size)
    options = {"stride": ones, "padding": [(0, 0)] * len(size), "dilation": ones, "groups": 1}
    x, w, dy = normal(0, (2, 3, *size), (4, 3, *size), (2, 4, *ones))
    found = on("cuda", functools.partial(value_and_grads, ops.conv))((x, w), dy)
    assert_close(found, (reference.conv(x, w, **options), reference.conv_grads(x, w, dy, **options)))


def test_nan_stays_in_its_group_when_other_blocks_of_groups_are_finite(platform):
    x, w = normal(0, (1, 512, 6), (512, 8, 3), dtype="float32")
    x[0, 9, 2] = np.nan
    expected = np.zeros((1, 512, 6), bool)
    expected[0, 8:16, 1:4] = True
    np.testing.assert_array_equal(np.isnan(ops.conv(x, w, padding=1, groups=64)), expected)


def test_nan_stays_in_its_example_when_tiny_images_are_stacked():
    options = {"stride": [2], "padding": [(2, 2)], "dilation": [1], "groups": 1}
    x, w, dy = normal(0, (4, 2, 5), (3, 2, 5), (4, 3, 3))
    dy[1, 0, -1], dy[3, 0, 0] = np.nan, np.nan
    _, (dx, _) = on("cuda", functools.partial(value_and_grads, functools.partial(ops.conv, **options)))(
        (x, w), dy
    )
    np.testing.assert_allclose(dx, reference.conv_grads(x, w, dy, **options)[0], atol=1e-12)


@pytest.mark.parametrize(("platform", "channels"), [("cuda", 1), ("tpu", 2)])
def test_nan_stays_in_its_window_and_its_group(platform, channels):
    options = {"stride": [2], "padding": [(1, 1)], "dilation": [1], "groups": 4}
    x, w, dy = normal(0, (2, 4 * channels, 9), (4 * channels, channels, 3), (2, 4 * channels, 5))
    x[0, 0, 4], dy[1, -1, 2] = np.nan, np.inf
    function = functools.partial(value_and_grads, functools.partial(ops.conv, **options))
    with np.errstate(invalid="ignore"):
        expected = reference.conv(x, w, **options), reference.conv_grads(x, w, dy, **options)[0]
    y, (dx, _) = on(platform, function)((x, w), dy)
    np.testing.assert_allclose(dx, expected[1], atol=1e-12)
    if platform == "tpu":  # the GPU's forward pass is lax's own
        np.testing.assert_allclose(y, expected[0], atol=1e-12)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("groups", [1, 2, 4])
def test_a_symbolic_batch(platform, groups):
    x, w = normal(0, (3, 4, 6), (4, 4 // groups, 3))

    def loss(x, w):
        y = ops.conv(x, w, stride=2, padding="same", groups=groups)
        return jnp.sin(ops.batch_norm(y, training=True)[0]).sum()

    gradient, unchecked = jax.jit(jax.grad(loss, (0, 1))), [jax.export.DisabledSafetyCheck.platform()]
    symbolic = jax.ShapeDtypeStruct((*jax.export.symbolic_shape("n"), 4, 6), x.dtype)
    exported = jax.export.export(gradient, platforms=[platform], disabled_checks=unchecked)(symbolic, w)
    assert_close(exported.call(x, w), gradient(x, w))


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_no_loop_and_no_branch_on_a_gpu(platform):
    def loss(x, w, depthwise):
        y = ops.conv_batch_norm(ops.conv(x, depthwise, stride=2, groups=4), w, training=True)[0]
        return jnp.sin(ops.batch_norm(y, training=True)[0]).sum().astype("float32")

    shapes = [jax.ShapeDtypeStruct(shape, "bfloat16") for shape in ((4, 8, 33), (32, 8, 1), (8, 2, 3))]
    text = lowered(jax.grad(loss, (0, 1, 2)), *shapes, platform=platform)
    assert "stablehlo.while" not in text and ("stablehlo.case" in text) == (platform == "tpu")


@pytest.mark.parametrize(
    "options",
    [
        {"padding": 1},
        {},
        {"stride": 2, "padding": 1, "groups": 2},
        {"stride": 2, "dilation": 2, "padding": "same"},
        {"stride": 3, "padding": "same_lower", "groups": 4},
        {"stride": 4, "padding": [(0, 1), (2, 0)]},
        {"padding": 2, "padding_mode": "reflect"},
        {"stride": 2, "padding": "same", "padding_mode": "circular"},
        {"padding": 1, "padding_mode": "replicate"},
    ],
    ids=str,
)
@pytest.mark.parametrize("operator", [ops.conv, ops.conv_transpose])
def test_a_symbolic_height_and_width(operator, options):
    (w,) = normal(0, (4, 4 // options.get("groups", 1), 3, 3))

    def loss(x, w):
        y = ops.group_norm(operator(x, w, **options), 2)
        return jnp.sin(ops.batch_norm(y, training=True)[0]).sum()

    step, unchecked = jax.jit(jax.value_and_grad(loss, (0, 1))), [jax.export.DisabledSafetyCheck.platform()]
    symbolic = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 4, height, width"), w.dtype)
    (x,) = normal(1, (2, 4, 7, 8))
    for platform in ("cpu", "cuda", "tpu"):
        exported = jax.export.export(step, platforms=[platform], disabled_checks=unchecked)(symbolic, w)
        with without_llvm_passes(platform != "cpu"):
            found = exported.call(x, w)
        assert_close(found, step(x, w))


@pytest.mark.parametrize(("stride", "dilation"), [(2, 3), (2, 2), (16, 3)])
def test_a_strided_dilated_program_does_not_grow_with_the_taps(stride, dilation):
    def lines(taps):
        step = jax.grad(lambda x, w: jnp.sin(ops.conv(x, w, stride=stride, dilation=dilation)).sum(), (0, 1))
        shapes = (
            jax.ShapeDtypeStruct(shape, "float32") for shape in ((2, 64, 200, 200), (64, 64, taps, taps))
        )
        return lowered(step, *shapes, platform="cuda").count("\n")

    assert lines(31) < 1.25 * lines(5)
