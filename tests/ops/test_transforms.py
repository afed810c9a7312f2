"""Each operator under each transform, against a plain version that JAX differentiates itself."""

import gc
import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from jax.test_util import check_grads

from handgrad import ops
from support import assert_close, derivatives, lowered, normal, plain_batch_norm

pytestmark = pytest.mark.usefixtures("x64", "quick_compiles")


class Operator(NamedTuple):
    """Two functions of a batch and of one more array."""

    ours: Callable
    plain: Callable
    shapes: tuple

    def arguments(self, *leading):
        return [jnp.asarray(a) for a in normal(0, *((*leading, *shape) for shape in self.shapes))]


def lax_conv(x, w):
    return lax.conv_general_dilated(x, w, [2], [(1, 1)], feature_group_count=2)


def lax_conv_transpose(x, w):
    return jax.vjp(lambda image: lax_conv(image, w), jnp.zeros((len(x), 4, 5), x.dtype))[1](x)[0]


def lax_weight_grad(x, w):
    return jax.vjp(lambda kernel: lax_conv(x, kernel), w)[1](lax_conv(x, w))[0]


def folded(x, v):
    weight, bias = ops.fold_batch_norm(
        jnp.outer(v, v)[..., None], v, v**2, v, ops.BatchNormStats(-v, 1 + v**2)
    )
    return jnp.einsum("nil,oi->nlo", x, weight[..., 0]) + bias[None, None]


def plain_folded(x, v):
    return (jnp.einsum("nil,i,o->nlo", x, v, v) + 2 * v) / jnp.sqrt(1 + v**2 + 1e-5) * v**2 + v


def plain_loss(p, t):
    return -t * jnp.log(p) - (1 - t) * jnp.log1p(-p)


def pools_and_resize(x, w):
    """All five halve x. Each result counts, so they can share a row and its compiled programs."""
    x = x * w[None, None]
    maxima = ops.max_pool(x, 2, **LAST) + ops.adaptive_max_pool(x, 2, **LAST)
    means = ops.avg_pool(x, 2, count_include_pad=False, **LAST) + ops.adaptive_avg_pool(x, 2, **LAST)
    return maxima + means + ops.resize(x, 2, **LAST)


def plain_pools(x, w):
    pairs = (x * w[None, None]).reshape(len(x), 2, 2, 2)
    return 2 * jnp.maximum(pairs[:, :, 0], pairs[:, :, 1]) + pairs.sum(2) + pairs[:, :, 0]


def warp(x, theta):
    grid = ops.affine_grid(jnp.broadcast_to(theta / 2, (x.shape[0], 1, 2)), 3)
    return ops.grid_sample(x, grid, method="cubic", **LAST)


def plain_warp(x, theta):
    places = theta[0, 0] * jnp.array([-2, 0, 2]) / 3 + theta[0, 1] + 1.5
    d = jnp.abs(places[:, None] - jnp.arange(4.0)[None])
    weights = jnp.where(
        d < 1, (1.25 * d - 2.25) * d**2 + 1, jnp.where(d < 2, -0.75 * (d - 1) * (d - 2) ** 2, 0)
    )
    return jnp.einsum("pq,nqc->npc", weights, x)


def unpool_and_refold(x, w):
    placed = ops.max_unpool(*ops.max_pool(x * w[None, None], 2, return_indices=True, **LAST), 4, **LAST)
    return ops.fold(ops.unfold(placed, 2, **LAST), 4, 2, **LAST)


def plain_unpool(x, w):
    pairs = (x * w[None, None]).reshape(len(x), 2, 2, 2)
    placed = jnp.where(pairs == pairs.max(2, keepdims=True), pairs, 0).reshape(x.shape)
    return placed * jnp.array([1.0, 2, 2, 1])[None, :, None]


def hats(places, size):
    """Each pixel's weight at each place."""
    return jnp.maximum(
        1 - jnp.abs(places[..., None] - lax.broadcast_to_rank(jnp.arange(float(size)), places.ndim + 1)), 0
    )


def box_of(w):
    """Its sides stay between 2 and 3 pixels, so the adaptive count is 3."""
    return jnp.array([0.8, 0.7, 3.3, 3.1]) + jnp.tanh(w) / 10


def shuffled_regions(x, w):
    image = ops.pixel_shuffle(ops.pixel_unshuffle(x, (2, 1), **LAST), (2, 2), **LAST)
    boxes = jnp.broadcast_to(box_of(w), (x.shape[0], 1, 4))
    return sum(ops.roi_align(image, boxes, 1, aligned=True, sampling_ratio=n, **LAST) for n in (2, None))


def plain_regions(x, w):
    image, (x1, y1, x2, y2) = (
        x.reshape(len(x), 2, 2, 2, 2).transpose(0, 1, 4, 3, 2).reshape(-1, 4, 4),
        box_of(w) - 0.5,
    )

    def mean(start, end, n):
        return hats(start + (end - start) * (jnp.arange(n + 0.0) + 0.5) / n, 4).mean(0)

    return sum(mean(y1, y2, n) @ image @ mean(x1, x2, n) for n in (2, 3)).reshape(-1, 1, 1, 1, 1)


def deformed(x, w):
    """Every array of both layers depends on the arguments. Each of two channels is a head."""
    y = ops.deform_conv(x, x[:, 1:], w, w[0, 0], mask=x[:, :3], kernel_layout="LIO", **LAST)
    points = jnp.stack([0.5 + y / 4, 0.5 + jnp.sin(y) / 4], -1)[:, None, :, None].swapaxes(2, 4)
    return ops.deformable_attention([x[:, None, :, :, None]], points, jnp.cos(points[..., 0]))


def plain_deformed(x, w):
    reads = hats(jnp.array([[[0.0, 1], [1, 2], [2, 3]]]) + x[:, 1:], 4)
    y = jnp.einsum("npkq,nqi,npk,kio->npo", reads, x, x[:, :3], w) + w[:1, :1]
    gains = jnp.cos(0.5 + y / 4) * hats(jnp.sin(y) / 4, 1)[..., 0]
    return jnp.einsum("nphq,nqh,nph->nh", hats(1.5 + y, 4), x, gains)[:, None, :, None]


def packed_with_state(x, w):
    """The rows are alike in their ids and lengths, so that the batch may be symbolic."""
    ids, lengths = jnp.broadcast_to(jnp.array([0, 0, 1, 1, 1, 1]), x.shape[:2]), jnp.full(x.shape[0], 5)
    options = {"segment_ids": ids, "lengths": lengths, "activation": jax.nn.silu, "kernel_layout": "LIO"}
    return ops.causal_conv(x, w, w[0, 0], x[:, :2] ** 2, **options, **LAST)[0]


def plain_packed(x, w):
    def document(state, tokens):
        joined, length = jnp.concatenate([state, tokens], 1), tokens.shape[1]
        return jax.nn.silu(w[:1] + sum(joined[:, j : j + length] * w[j][None] for j in range(3)))

    return jnp.concatenate(
        [document(x[:, :2] ** 2, x[:, :2]), document(0 * x[:, :2], x[:, 2:5]), 0 * x[:, 5:]], 1
    )


def standardised(x, axes):
    return (x - x.mean(axes, keepdims=True)) / jnp.sqrt(x.var(axes, keepdims=True) + 1e-5)


LAST = {"layout": "channels_last"}
CONV = {"stride": 2, "padding": 1, "groups": 2}
OPERATORS = {
    "conv": Operator(lambda x, w: ops.conv(x, w, **CONV), lax_conv, ((4, 4, 5), (6, 2, 3))),
    "conv_transpose": Operator(
        lambda x, w: ops.conv_transpose(x, w, **CONV), lax_conv_transpose, ((4, 6, 3), (6, 2, 3))
    ),
    "conv_weight_grad": Operator(
        lambda x, w: ops.conv_weight_grad(x, ops.conv(x, w, **CONV), 3, **CONV),
        lax_weight_grad,
        ((4, 4, 5), (6, 2, 3)),
    ),
    "causal_conv": Operator(packed_with_state, plain_packed, ((4, 6, 2), (3, 1, 2))),
    "batch_norm": Operator(
        lambda x, s: ops.batch_norm(x, s, s**2, training=True, layout="NLC")[0],
        lambda x, s: plain_batch_norm(x, s, s**2),
        ((4, 3, 2), (2,)),
    ),
    "group_norm, instance_norm": Operator(
        lambda x, s: ops.group_norm(x, 1, s, s**2, **LAST) + ops.instance_norm(x, **LAST),
        lambda x, s: standardised(x, (1, 2)) * s[None, None] + s[None, None] ** 2 + standardised(x, 1),
        ((4, 3, 2), (2,)),
    ),
    "pools and resize": Operator(pools_and_resize, plain_pools, ((4, 4, 2), (2,))),
    "affine_grid, grid_sample": Operator(warp, plain_warp, ((4, 4, 2), (1, 2))),
    "shuffles, roi_align": Operator(shuffled_regions, plain_regions, ((4, 4, 2, 2), (4,))),
    "deform_conv, deformable_attention": Operator(deformed, plain_deformed, ((4, 4, 2), (2, 2, 2))),
    "max_unpool, unfold, fold": Operator(unpool_and_refold, plain_unpool, ((4, 4, 2), (2,))),
    "conv_batch_norm": Operator(
        lambda x, w: ops.conv_batch_norm(
            x, w, w[0, 0], w[0, 1], training=True, layout="NLC", kernel_layout="LIO"
        )[0],
        lambda x, w: plain_batch_norm(x @ w[0], w[0, 0], w[0, 1]),
        ((4, 3, 2), (1, 2, 4)),
    ),
    "fold_batch_norm": Operator(folded, plain_folded, ((4, 2, 3), (2,))),
    "from_logits": Operator(
        lambda x, w: ops.binary_cross_entropy_with_logits(x, jnp.cos(x) ** 2, weight=w, reduction="none"),
        lambda x, w: w * plain_loss(jax.nn.sigmoid(x), jnp.cos(x) ** 2),
        ((4, 3), (3,)),
    ),
    "from_probs": Operator(
        lambda x, w: ops.binary_cross_entropy(jax.nn.sigmoid(x), jnp.cos(x) ** 2, weight=w),
        lambda x, w: (w * plain_loss(jax.nn.sigmoid(x), jnp.cos(x) ** 2)).mean(),
        ((4, 3), (3,)),
    ),
}


@pytest.fixture(params=OPERATORS)
def operator(request):
    return OPERATORS[request.param]


def step(function):
    """A loss whose cotangent differs in every element, with its gradients."""
    return jax.value_and_grad(lambda x, w: jnp.sin(function(x, w)).sum(), (0, 1))


def assert_same(transform, operator, *arguments):
    assert_close(transform(operator.ours)(*arguments), transform(operator.plain)(*arguments), 1e-9)


@pytest.mark.parametrize("modes", ["f", "r", "rr", "rf", "fr", "rrr", "frf", "frr"])
def test_derivatives(operator, modes):
    assert_same(lambda f: derivatives(lambda x, w: jnp.sin(f(x, w)), modes), operator, *operator.arguments())


def test_finite_differences(operator):
    check_grads(jax.jit(operator.ours), operator.arguments(), order=2, modes=["rev"], eps=1e-6)


def test_the_hand_written_rule_is_what_runs(operator, monkeypatch):
    """With the rules made to return zeros, neither mode has any other way to a derivative."""
    for rule in (rule for rule in gc.get_objects() if type(rule) is jax.custom_vjp):
        if rule.bwd and rule.bwd.__module__.startswith("handgrad"):
            monkeypatch.setattr(
                rule, "bwd", lambda *a, bwd=rule.bwd: jax.tree.map(lambda part: 0 * part, bwd(*a))
            )
    if operator.ours is folded:  # whose products with the gain are plain ones
        operator = operator._replace(
            ours=lambda x, v: ops.fold_batch_norm(
                jnp.ones((11, 1, 1)), None, x[:, 0, 0], None, (jnp.ones(11), x[:, 0, 1] ** 2)
            )
        )
    # Shapes that no other test uses, so that no traced rule is shared with them.
    x, w = operator.arguments()
    x = jnp.concatenate([x, x, x[:3]])
    found = jax.jit(lambda *a: [derivatives(operator.ours, mode)(*a) for mode in "rf"])(x, w)
    assert not any(leaf.any() for leaf in jax.tree.leaves(found))


def test_hessian(operator):
    assert_same(
        lambda f: jax.jit(jax.hessian(lambda x, w: jnp.sin(f(x, w)).sum(), 1)),
        operator,
        *operator.arguments(),
    )


@pytest.mark.parametrize("axes", [(0, None), (None, 1), (1, 0)])
def test_vmap(operator, axes):
    arguments = [
        a[0] if axis is None else jnp.moveaxis(a, 0, axis) for a, axis in zip(operator.arguments(3), axes)
    ]
    examples = [
        [a if axis is None else a.take(i, axis) for a, axis in zip(arguments, axes)] for i in range(3)
    ]
    results = list(itertools.starmap(jax.jit(step(operator.plain)), examples))
    expected = jax.tree.map(lambda *leaves: jnp.stack(leaves), *results)
    assert_close(jax.jit(jax.vmap(step(operator.ours), axes))(*arguments), expected, 1e-9)


def test_checkpoint(operator):
    policy = jax.checkpoint_policies.dots_saveable
    assert_same(
        lambda f: derivatives(jax.checkpoint(f, policy=policy), "rr"), operator, *operator.arguments()
    )


@pytest.mark.parametrize("modes", ["rr", "rf"])
def test_scan(operator, modes):
    def scanned(f):
        return derivatives(lambda xs, w: lax.scan(lambda _, x: (None, jnp.sin(f(x, w))), None, xs)[1], modes)

    assert_same(scanned, operator, operator.arguments(2)[0], operator.arguments()[1])


def test_disable_jit(operator):
    expected = jax.jit(step(operator.plain))(*operator.arguments())
    with jax.disable_jit():
        assert_close(step(operator.ours)(*operator.arguments()), expected, 1e-9)


def test_pmap(operator):
    xs, w = operator.arguments(4)[0], operator.arguments()[1]
    assert_same(lambda f: jax.pmap(step(f), in_axes=(0, None)), operator, xs, w)


@pytest.mark.parametrize("check_vma", [True, False])
def test_shard_map(operator, check_vma):
    xs, w = operator.arguments(4)[0], operator.arguments()[1]
    mesh = jax.make_mesh((4,), ("d",), (AxisType.Auto,))
    specs = {"in_specs": (P("d"), P()), "out_specs": P("d"), "check_vma": check_vma}
    ours = jax.shard_map(lambda x, w: operator.ours(x[0], w)[None], mesh=mesh, **specs)
    expected = derivatives(lambda xs, w: jnp.stack([operator.plain(x, w) for x in xs]), "rr")(xs, w)
    assert_close(derivatives(ours, "rr")(xs, w), expected, 1e-9)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_sharded_jit(operator, axis_type):
    x, w = operator.arguments()
    expected = jax.jit(step(operator.plain))(x, w)
    mesh = jax.make_mesh((4,), ("d",), (axis_type,))
    x, w = jax.device_put((x, w), (NamedSharding(mesh, P("d")), NamedSharding(mesh, P())))
    assert_close(operator.ours(x, w), operator.plain(*operator.arguments()), 1e-9)
    with jax.set_mesh(mesh):
        assert_close(jax.jit(step(operator.ours))(x, w), expected, 1e-9)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_a_sharded_batch_is_never_gathered(axis_type):
    def network(x, w):
        y = ops.batch_norm(ops.conv(x, w, stride=2), training=True)[0]
        return ops.binary_cross_entropy_with_logits(ops.conv_transpose(y, w, stride=2), 1)

    mesh = jax.make_mesh((4,), ("d",), (axis_type,))
    x, w = normal(0, (8, 4, 9, 9), (6, 4, 3, 3))
    with jax.set_mesh(mesh):
        program = jax.jit(step(network)).lower(jax.device_put(x, P("d")), w).compile().as_text()
    assert "all-reduce" in program and "all-gather" not in program


def test_export_with_a_symbolic_batch(operator):
    x, w = operator.arguments()
    symbolic = jax.ShapeDtypeStruct((*jax.export.symbolic_shape("n"), *x.shape[1:]), x.dtype)
    exported = jax.export.export(jax.jit(step(operator.ours)))(symbolic, w)
    assert_close(exported.call(x[:3], w), jax.jit(step(operator.plain))(x[:3], w), 1e-9)


def test_strict_numpy_settings(operator):
    x, w = operator.arguments()
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"), jax.debug_nans(True):
        found = step(operator.ours)(x, w)
    assert_close(found, jax.jit(step(operator.plain))(x, w), 1e-9)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("name", ["conv", "conv_transpose", "conv_weight_grad"])
@pytest.mark.parametrize("order", [1, 2])
def test_accelerators_get_plain_convolutions(platform, name, order):
    """These groups are narrow, so a TPU's program has a branch for NaN, with one more convolution in it."""
    operator = OPERATORS[name]
    arguments = [argument.astype("bfloat16") for argument in operator.arguments()]

    def program(function):
        for _ in range(order - 1):
            function = (lambda f: lambda x, w: step(f)(x, w)[1][0])(function)
        return jax.export.export(jax.jit(step(function)), platforms=[platform])(*arguments).mlir_module()

    ours, stock = program(operator.ours), program(operator.plain)
    branches = ours.count("stablehlo.case")
    assert 0 < count_convolutions(ours) - branches <= count_convolutions(stock)
    assert platform == "tpu" or not branches
    assert not any(f"stablehlo.{op}" in ours for op in ("while", "gather", "scatter", "dot_general"))
    assert all("f32" not in line for line in ours.splitlines() if "stablehlo.convolution" in line)


def count_convolutions(text):
    return text.count("stablehlo.convolution")


@pytest.mark.parametrize("argnum", [0, 1])
def test_an_unwanted_gradient_costs_nothing(argnum):
    operator = OPERATORS["conv"]
    gradient = jax.grad(lambda x, w: operator.ours(x, w).sum(), argnum)
    assert count_convolutions(lowered(gradient, *operator.arguments(), platform="cuda")) == 1


def test_a_named_convolution_is_saved_by_checkpoint():
    operator = OPERATORS["conv"]

    def convolutions(policy):
        named = jax.checkpoint(lambda x, w: jnp.sin(checkpoint_name(operator.ours(x, w), "y")), policy=policy)
        return str(jax.make_jaxpr(step(named))(*operator.arguments())).count("Map.FORWARD")

    assert convolutions(jax.checkpoint_policies.save_only_these_names("y")) < convolutions(None)
