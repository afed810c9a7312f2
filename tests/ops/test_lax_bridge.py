"""`conv_general_dilated` and `accelerate` against lax."""

import collections
import functools
import inspect
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from handgrad import ops
from support import assert_close, derivatives, lowered, normal, value_and_grads

pytestmark = pytest.mark.usefixtures("x64")


def random_call(seed):
    rng = np.random.default_rng(seed)
    rank = rng.choice([0, 1, 1, 2, 2, 2, 3, 4])
    groups, batch_groups = [(1, 1), (1, 1), (2, 1), (1, 2)][rng.integers(4)]
    batch, inputs, outputs = rng.integers(1, 4, 3)
    sizes = [
        [batch * batch_groups, inputs * groups, *rng.integers(3, 7 if rank < 3 else 5, rank)],
        [outputs * groups * batch_groups, inputs, *rng.integers(1, 4, rank)],
    ]
    specs = [tuple(map(int, rng.permutation(rank + 2))) for _ in range(3)]
    lhs, rhs = normal(seed, *([size[axis] for axis in np.argsort(spec)] for size, spec in zip(sizes, specs)))

    def factors():
        return tuple(map(int, rng.integers(1, 4 if rng.random() < 0.5 else 2, rank)))

    options = {name: factors() for name in ("window_strides", "lhs_dilation", "rhs_dilation")}
    options["padding"] = [tuple(map(int, rng.integers(-1, 4, 2))) for _ in range(rank)]
    options |= {"feature_group_count": groups, "batch_group_count": batch_groups}
    return lhs, rhs, {**options, "dimension_numbers": lax.ConvDimensionNumbers(*specs)}


def leftovers(function, *arguments):
    """How many lax convolutions the function still has."""
    return str(jax.make_jaxpr(function)(*arguments)).count("conv_general_dilated[")


def should_be_covered(lhs, rhs, options):
    """By the manual's table. None for an input dilation that may be a weight gradient's."""
    stock = functools.partial(lax.conv_general_dilated, **options)
    if not 3 <= lhs.ndim <= 5 or not jax.eval_shape(stock, lhs, rhs).size:
        return False
    if max(options["lhs_dilation"]) == 1:
        return True
    return False if max(options["window_strides"]) > 1 and max(options["rhs_dilation"]) > 1 else None


@pytest.mark.parametrize("number", range(40))
def test_random_calls_match_lax(number, platform):
    lhs, rhs, options = random_call(number + {"cpu": 0, "gpu": 40, "tpu": 80}[platform])
    stock, ours = (functools.partial(module.conv_general_dilated, **options) for module in (lax, ops))
    (dy,) = normal(number, jax.eval_shape(stock, lhs, rhs).shape)
    expected = value_and_grads(stock, (lhs, rhs), dy)
    assert_close(value_and_grads(ours, (lhs, rhs), dy), expected)
    # Around the gradient, accelerate meets the convolutions that lax's own autodiff emits.
    assert_close(ops.accelerate(functools.partial(value_and_grads, stock))((lhs, rhs), dy), expected)


def test_the_documented_calls_are_taken_and_the_others_handed_to_lax_as_they_came():
    verdicts = collections.Counter()
    for lhs, rhs, options in map(random_call, range(120)):
        stock, ours = (functools.partial(module.conv_general_dilated, **options) for module in (lax, ops))
        verdicts[covered := should_be_covered(lhs, rhs, options)] += 1
        if covered:
            assert not leftovers(ours, lhs, rhs)
        elif covered is False:
            assert str(jax.make_jaxpr(ours)(lhs, rhs)) == str(jax.make_jaxpr(stock)(lhs, rhs))
    assert min(verdicts[True], verdicts[False]) >= 20


def test_the_signature_is_that_of_lax():
    ours, stock = (
        inspect.signature(module.conv_general_dilated).parameters.values() for module in (ops, lax)
    )
    assert [(p.name, p.default) for p in ours] == [(p.name, p.default) for p in stock]


@pytest.mark.parametrize(
    ("dtype", "result"),
    [("int32", None), ("int8", "int32"), ("bfloat16", "float32"), ("float16", None), ("complex64", None)],
)
def test_element_types(dtype, result):
    lhs, rhs = (jnp.asarray((3 * array).round(), dtype) for array in normal(0, (2, 3, 7), (4, 3, 3)))
    options = {"preferred_element_type": result, "precision": ("highest", "default")}
    found, expected = (module.conv_general_dilated(lhs, rhs, [2], "SAME", **options) for module in (ops, lax))
    assert found.dtype == expected.dtype
    assert_close(found, expected, 0)


def test_errors_are_those_of_lax():
    with pytest.raises(ValueError, match="conv_general_dilated lhs feature dimension"):
        ops.conv_general_dilated(jnp.ones((1, 2, 5)), jnp.ones((1, 3, 3)), [1], "SAME")


def layer(x, w):
    return jnp.tanh(lax.conv(x, w, [1], "SAME"))


def sharded(x, w):
    return jax.shard_map(layer, mesh=Mesh(jax.devices(), "d"), in_specs=(P("d"), P()), out_specs=P("d"))(x, w)


NESTS = {
    "jit": jax.jit(layer),
    "scan": lambda x, w: lax.scan(lambda x, _: (layer(x, w), None), x, length=2)[0],
    "cond": lambda x, w: lax.cond(x.sum() > 0, layer, lambda x, w: -layer(x, w), x, w),
    "while": lambda x, w: lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, layer(s[1], w)), (0, x))[1],
    "checkpoint": jax.checkpoint(jax.jit(layer)),
    "shard_map": sharded,
}
ARGUMENTS = normal(0, (4, 3, 6), (3, 3, 3))


@pytest.mark.parametrize("name", NESTS)
def test_accelerate_reaches_inside(name):
    function, modes = NESTS[name], "f" if name == "while" else "rr"
    assert leftovers(function, *ARGUMENTS) > leftovers(ops.accelerate(function), *ARGUMENTS) == 0
    assert_close(ops.accelerate(function)(*ARGUMENTS), function(*ARGUMENTS))
    assert_close(
        derivatives(ops.accelerate(function), modes)(*ARGUMENTS), derivatives(function, modes)(*ARGUMENTS)
    )


@pytest.mark.parametrize("transform", [jax.vmap, jax.pmap])
def test_accelerate_composes_with_maps(transform):
    def step(x, w):
        return lax.pmean(jax.grad(lambda w: layer(x[None], w).sum())(w), "d")

    mapped = functools.partial(transform, axis_name="d", in_axes=(0, None))
    expected = mapped(step)(*ARGUMENTS)
    assert_close(mapped(ops.accelerate(step))(*ARGUMENTS), expected)
    assert_close(ops.accelerate(mapped(step))(*ARGUMENTS), expected)


def test_custom_derivative_rules_stay_in_force():
    reverse, forward = jax.custom_vjp(layer), jax.custom_jvp(layer)
    reverse.defvjp(lambda x, w: (layer(x, w), w), lambda w, dy: (7 * dy, 0 * w))
    forward.defjvp(lambda primals, tangents: (layer(*primals), 7 * tangents[0]))
    for function in map(ops.accelerate, (reverse, forward)):
        assert leftovers(function, *ARGUMENTS) == 0
        assert (jax.grad(lambda *a, function=function: function(*a).sum())(*ARGUMENTS) == 7).all()


def test_pytrees_keywords_and_plain_values():
    def function(tree, *, repeats, activation, label):
        x = tree["x"]
        for _ in range(repeats):
            x = activation(layer(x, tree["w"][0]))
        return {"y": x, "label": label, "nothing": None}

    tree, options = (
        {"x": ARGUMENTS[0], "w": ARGUMENTS[1:]},
        {"repeats": 2, "activation": jnp.sin, "label": "a"},
    )
    found = ops.accelerate(function)(tree, **options)
    assert (found["label"], found["nothing"]) == ("a", None)
    assert_close(found["y"], function(tree, **options)["y"])


def test_a_function_may_branch_on_an_array():
    def branching(x, w):
        return layer(x, w) if x.sum() > 0 else -layer(x, w)

    with warnings.catch_warnings(action="error"):
        assert_close(ops.accelerate(branching)(*map(jnp.asarray, ARGUMENTS)), branching(*ARGUMENTS))
    with pytest.raises(ZeroDivisionError):
        ops.accelerate(lambda: 1 / 0)()


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_accelerators_get_no_more_convolutions(platform):
    def loss(x, w):
        return lax.conv_transpose(layer(x, w), w, [2], "SAME", dimension_numbers=("NCH", "OIH", "NCH")).sum()

    stock = jax.grad(loss, (0, 1))
    texts = [
        lowered(f, *ARGUMENTS, platform=platform)
        for f in (stock, ops.accelerate(stock), jax.grad(ops.accelerate(loss), (0, 1)))
    ]
    assert leftovers(ops.accelerate(stock), *ARGUMENTS) == 0
    assert all(
        0 < text.count("stablehlo.convolution") <= texts[0].count("stablehlo.convolution") for text in texts
    )
    assert not any("stablehlo.while" in text for text in texts)
