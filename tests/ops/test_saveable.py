"""What a checkpoint keeps of the operators, under `saveable` and under JAX's own policies."""

import collections
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import Offloadable, checkpoint_name
from jax.extend.core import jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from handgrad import ops
from support import assert_close, derivatives, normal, plain_batch_norm

pytestmark = pytest.mark.usefixtures("x64")
POLICIES = jax.checkpoint_policies
LAST = {"layout": "channels_last"}
X, *WEIGHTS = normal(0, (4, 8, 6, 3), (3, 3, 3, 8), (1, 1, 8, 2), (3, 3, 2, 2), (1, 1, 2, 8), (2, 2, 8, 5))


def stock_conv(x, w):
    return lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))


def our_conv(x, w, **options):
    return ops.conv(x, w, padding="same", kernel_layout="HWIO", **LAST, **options)


def our_norm(x, **options):
    return ops.sync_batch_norm(x, training=True, **{"axis_name": None} | options, **LAST)[0]


def network(weights, x, conv=our_conv, norm=our_norm):
    """A stem, a bottleneck and a head."""
    y = x = jax.nn.relu(norm(conv(x, weights[0])))
    for w in weights[1:4]:
        y = norm(conv(jax.nn.silu(y), w))
    return jnp.sin(conv(jax.nn.relu(x + y), weights[4])).sum()


stock = functools.partial(network, conv=stock_conv, norm=lambda x: plain_batch_norm(x, 1, 0))


def kept(function, *arguments):
    """The channel counts of the images that the backward pass is given, but for the arguments."""
    _, pullback = jax.eval_shape(lambda *arguments: jax.vjp(function, *arguments), *arguments)
    shapes = collections.Counter(leaf.shape for leaf in jax.tree.leaves(pullback))
    shapes -= collections.Counter(leaf.shape for leaf in jax.tree.leaves(arguments))
    return sorted(shape[-1] for shape in shapes.elements() if np.prod(shape[:-1]) >= 48)


def primitives(function, *arguments):
    def walk(jaxpr):
        for equation in jaxpr.eqns:
            yield equation.primitive.name
            for inner in jaxprs_in_params(equation.params):
                yield from walk(inner)

    return collections.Counter(walk(dce_jaxpr(jax.make_jaxpr(function)(*arguments).jaxpr, True)[0]))


def lean(function, policy=ops.saveable):
    return jax.checkpoint(function, policy=policy)


@pytest.mark.parametrize("function", [network, ops.accelerate(functools.partial(network, conv=stock_conv))])
def test_it_keeps_convolutions_and_residual_sums_but_not_a_widening_layer(function):
    assert kept(lean(function), WEIGHTS, X) == [2, 2, 5, 8, 8]
    assert len(kept(function, WEIGHTS, X)) > 10


def test_statistics_are_measured_once_and_only_the_widening_layer_twice():
    plain, found = (primitives(jax.value_and_grad(each), WEIGHTS, X) for each in (network, lean(network)))
    assert (found["handgrad_moments"], found["handgrad_conv"]) == (4, plain["handgrad_conv"] + 1)


@pytest.mark.parametrize("modes", ["r", "f", "rr", "rf"])
def test_derivatives_do_not_change(modes):
    assert_close(derivatives(lean(network), modes)(WEIGHTS, X), derivatives(stock, modes)(WEIGHTS, X), 1e-9)


def of_large_kernels(primitive, *types, **params):
    return primitive is lax.conv_general_dilated_p and types[1].shape[0] == 3


@pytest.mark.parametrize(
    "policy",
    [POLICIES.dots_saveable, POLICIES.dots_with_no_batch_dims_saveable, of_large_kernels, None],
    ids=["dots", "products alone", "a user's own", "nothing"],
)
@pytest.mark.parametrize("frozen", [0, 2])
def test_a_policy_keeps_what_it_kept_of_lax(policy, frozen):
    def with_frozen(function):
        return lambda weights, x: function([*WEIGHTS[:frozen], *weights], lax.stop_gradient(x))

    theirs, arguments = with_frozen(stock), (WEIGHTS[frozen:], X)
    expected = kept(lean(theirs, policy), *arguments)
    assert bool(expected) == (policy in (POLICIES.dots_saveable, of_large_kernels))
    for function in (
        ops.accelerate(lean(theirs, policy)),
        lean(ops.accelerate(theirs), policy),
        lean(with_frozen(functools.partial(stock, conv=our_conv)), policy),
        lean(with_frozen(functools.partial(stock, conv=jax.jit(our_conv))), policy),
    ):
        assert kept(function, *arguments) == expected


def test_a_policy_sees_a_pool_and_a_gradient_penalty():
    def penalty(w, x):
        def critic(x):
            pooled = lax.reduce_window(stock_conv(x, w), 0.0, lax.add, (1, 2, 2, 1), (1, 1, 1, 1), "SAME")
            return jnp.sin(pooled).sum()

        return jnp.sin(jax.grad(critic)(x)).sum()

    for policy in (POLICIES.dots_saveable, lambda primitive, *_, **__: "reduce_window" in primitive.name):
        function = lean(functools.partial(penalty, x=X), policy)
        assert kept(ops.accelerate(function), WEIGHTS[0]) == kept(function, WEIGHTS[0]) != []


def test_it_combines_with_another_policy():
    def function(w, x):
        return jnp.sin(checkpoint_name(jnp.tanh(our_conv(x, w)), "mine")).sum()

    both = POLICIES.save_from_both_policies(ops.saveable, POLICIES.save_only_these_names("mine"))
    assert (kept(lean(function), WEIGHTS[0], X), kept(lean(function, both), WEIGHTS[0], X)) == ([8], [8, 8])


@pytest.mark.parametrize("split", ["batch", "image"])
@pytest.mark.parametrize("check_vma", [True, False])
def test_nothing_crosses_devices_twice(split, check_vma):
    def loss(weights, x):
        conv = functools.partial(our_conv, split_over="d" if split == "image" else None)
        return network(weights, x, conv, functools.partial(our_norm, axis_name="d"))

    def step(wrap):
        def on_each(weights, x):
            gradients = jax.grad(wrap(loss))(weights, x)
            return gradients if check_vma else lax.psum(gradients, "d")

        specs = {"in_specs": (P(), P("d") if split == "batch" else P(None, "d")), "out_specs": P()}
        return jax.jit(jax.shard_map(on_each, mesh=mesh, check_vma=check_vma, **specs))

    def collectives(function):
        return {
            name: n for name, n in primitives(function, WEIGHTS, X).items() if re.match("psum|pperm", name)
        }

    mesh = jax.make_mesh((4,), ("d",), (AxisType.Auto,))
    assert collectives(step(lean)) == collectives(step(lambda loss: loss)) != {}
    assert_close(step(lean)(WEIGHTS, X), jax.jit(jax.grad(stock))(WEIGHTS, X), 1e-9)


def test_running_statistics_are_updated_once():
    def loss(w, stats):
        y, stats = ops.batch_norm(our_conv(X, w), stats=stats, training=True, decay=0.5, **LAST)
        return jnp.sin(y).sum(), stats

    _, stats = jax.grad(lean(loss), has_aux=True)(WEIGHTS[0], ops.BatchNormStats.init(8))
    z = stock_conv(X, WEIGHTS[0])
    assert_close(stats, (z.mean((0, 1, 2)) / 2, (1 + z.var((0, 1, 2))) / 2), 1e-9)


def test_under_vmap_scan_and_a_symbolic_size():
    def deep(ws, x):
        return lax.scan(lambda x, w: (jnp.tanh(our_norm(our_conv(x, w))), None), x, ws)[0].sum()

    ws, xs = normal(1, (5, 3, 3, 3, 3), (2, *X.shape))
    assert kept(lean(deep), ws, X) == [3]  # the steps' convolutions, stacked
    mapped = [jax.jit(jax.vmap(jax.grad(each), (None, 0)))(ws, xs) for each in (lean(deep), deep)]
    assert_close(*mapped, 1e-9)
    symbolic = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, height, width, 3"), X.dtype)
    exported = jax.export.export(jax.jit(jax.grad(lean(deep))))(ws, symbolic)
    assert_close(exported.call(ws, xs[0]), mapped[1][0], 1e-9)


def test_a_policy_offloads_what_it_offloaded_of_lax():
    def to_the_host(primitive, *types, **params):
        return of_large_kernels(primitive, *types, **params) and Offloadable("device", "pinned_host")

    def on_the_host(function):
        residuals = jax.make_jaxpr(lambda *a: jax.vjp(lean(function, to_the_host), *a)[1])(WEIGHTS, X)
        return sorted(each.size for each in residuals.out_avals if each.memory_space == jax.memory.Space.Host)

    for function in (network, ops.accelerate(stock)):
        assert on_the_host(function) == on_the_host(stock) != []
        assert kept(lean(function, to_the_host), WEIGHTS, X) == [2, 8]
        found = jax.jit(jax.grad(lean(function, to_the_host)))(WEIGHTS, X)
        assert_close(found, jax.jit(jax.grad(stock))(WEIGHTS, X), 1e-9)
