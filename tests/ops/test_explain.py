"""`explain` against what is really lowered."""

import functools
import re
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from benchmarks.layers import listed_layers, slow_on_cpu_layers, small_layers, with_gradients
from handgrad import ops

X, W = np.ones((8, 16, 12, 12), np.float32), np.ones((16, 1, 3, 3), np.float32)


def layer(x, w):
    return ops.conv(x, w, padding=1, groups=16)


def only_row(function, *arrays, **options):
    (row,) = ops.explain(function, *arrays, **options).rows
    return row


def lowered_methods(function, *arrays, platform="cpu"):
    program = jax.jit(function).trace(*arrays).lower(lowering_platforms=(platform.replace("gpu", "cuda"),))
    return set(re.findall(r"handgrad\.(\w+)(?=[/\"])", program.as_text(debug_info=True)))


@pytest.mark.parametrize("platform", ["cpu", "gpu", "tpu"])
def test_it_names_the_methods_that_are_lowered(platform):
    for case in [*listed_layers(), *small_layers(), *slow_on_cpu_layers()][::2]:
        arrays = [jax.ShapeDtypeStruct(shape, "float32") for shape in case.shapes()]
        rows = ops.explain(with_gradients(case.in_handgrad), *arrays, platform=platform).rows
        assert sorted(row.part for row in rows) == ["forward", "input gradient", "weight gradient"]
        assert all(
            row.method == row.chain[0] and {row.method, "plain"} <= set(row.candidates) for row in rows
        )
        named = {name for row in rows for name in row.chain}
        assert named == lowered_methods(with_gradients(case.in_handgrad), *arrays, platform=platform), case


def test_every_family_has_rows_and_nothing_is_compiled(caplog):
    def loss(x, w):
        y = ops.batch_norm(ops.conv_transpose(x, w, groups=16), training=True)[0]
        y = ops.resize(ops.max_pool(ops.group_norm(y, 2), 2), 5)
        return jnp.sin(ops.adaptive_avg_pool(y, 2)).sum()

    with jax.log_compiles():
        found = ops.explain(jax.grad(loss, 1), X, W)
    assert "Compiling" not in caplog.text
    assert {(row.operator, row.part) for row in found.rows} == {
        ("conv_transpose", "forward"),
        ("conv_transpose", "weight gradient"),
        *((name, part) for name in ("batch_norm", "group_norm") for part in ("moments", "backward sums")),
        *(
            (name, part)
            for name in ("max_pool", "resize", "adaptive_avg_pool")
            for part in ("forward", "input gradient")
        ),
    }
    assert str(found).count("%") == len(found.rows) == found._repr_html_().count("<tr>") - 1
    assert max(map(len, str(found).splitlines())) <= 120


@pytest.mark.parametrize("wrap", [jax.jit, jax.checkpoint, ops.accelerate])
def test_rows_name_their_lines_and_the_largest_share_comes_first(wrap):
    def loss(x, w):
        small = ops.conv(x[:2], w, groups=16)
        twice = ops.conv(x, w, groups=16)
        twice += ops.conv(-x, w, groups=16)
        return jnp.sin(small).sum() + jnp.sin(twice).sum() + lax.conv(x[:1, :1], w[:1], (1, 1), "SAME").sum()

    rows, first = ops.explain(jax.value_and_grad(wrap(loss), 1), X, W).rows, loss.__code__.co_firstlineno
    lines = [
        sorted(int(place.removeprefix("test_explain.py:")) - first for place in row.where) for row in rows
    ]
    assert lines[:4] == [[2, 3], [2, 3], [1], [1]] and set(map(tuple, lines[4:])) == {(4,)}
    assert sum(row.share for row in rows) == pytest.approx(1)
    assert rows[0].share == pytest.approx(8 * rows[2].share, rel=0.05)


def test_a_symbolic_batch_has_rows_but_no_shares():
    def function(x, w):
        return ops.max_pool(ops.conv(x, w, groups=16), 2), lax.conv(x[:, :1], w, (1, 1), "SAME")

    x = jax.ShapeDtypeStruct((*jax.export.symbolic_shape("n"), *X.shape[1:]), X.dtype)
    found = ops.explain(function, x, W)
    assert [row.share for row in found.rows] == [0, 0, 0] and "%" not in str(found)


def test_it_counts_calls_and_steps_and_leaves_out_dead_code():
    def function(x, w):
        ops.max_pool(x, 2)
        x = lax.scan(lambda x, _: (jax.checkpoint(layer)(x, w), None), x, length=5)[0]
        return jax.jit(layer)(layer(x, w), w)

    assert only_row(function, X, W).count == 7


def test_static_arguments_and_results_that_are_not_arrays():
    function = jax.jit(
        lambda x, w, groups, *, stride: ops.conv(x, w, groups=groups, stride=stride),
        static_argnames=("groups", "stride"),
    )
    assert "stride 2x2, 16 groups" in only_row(function, X, W, 16, stride=2).shapes
    assert (
        only_row(lambda batch, mode: (mode, layer(**batch)), {"x": X, "w": W}, "train").method == "depthwise"
    )


def test_maps_give_the_shapes_of_one_device():
    xs, mesh = X.reshape(4, 2, *X.shape[1:]), jax.make_mesh((4,), ("d",), (AxisType.Auto,))
    mapped = jax.shard_map(layer, mesh=mesh, in_specs=(P("d"), P()), out_specs=P("d"))
    for function, x, batch in [
        (jax.vmap(layer, (0, None)), xs, 8),
        (jax.pmap(layer, in_axes=(0, None)), xs, 2),
        (mapped, X, 2),
    ]:
        row = only_row(function, x, W)
        assert (row.method, row.shapes.split()[1]) == ("depthwise", f"{batch}x12x12x16")


@pytest.mark.parametrize(
    "how", ["argument", "shape", "in_shardings", "constraint", "explicit", "half manual"]
)
def test_a_sharded_jit_shows_its_fallback(how):
    mesh = jax.make_mesh((2, 2), ("a", "b"), (AxisType.Explicit if how == "explicit" else AxisType.Auto,) * 2)
    sharding = jax.NamedSharding(mesh, P("a"))
    function, x = {
        "argument": (layer, jax.device_put(X, sharding)),
        "shape": (layer, jax.ShapeDtypeStruct(X.shape, X.dtype, sharding=sharding)),
        "in_shardings": (jax.jit(layer, in_shardings=(sharding, None)), X),
        "constraint": (lambda x, w: layer(lax.with_sharding_constraint(x, sharding), w), X),
        "explicit": (layer, jax.device_put(X, sharding)),
        "half manual": (
            jax.shard_map(layer, mesh=mesh, in_specs=(P("a"), P()), out_specs=P("a"), axis_names={"a"}),
            X,
        ),
    }[how]
    row = only_row(function, x, W)
    assert {row.method} == lowered_methods(function, x, W) == {"depthwise" if how == "explicit" else "plain"}
    assert ("splits" in row.note) == ("depthwise" not in row.candidates) == (how != "explicit")


@pytest.mark.parametrize(
    ("wrap", "dtype", "options", "words"),
    [
        (jax.jit, "float32", {}, "accelerate does not wrap it"),
        (ops.accelerate, "int32", {}, "integer"),
        (ops.accelerate, "bfloat16", {"preferred_element_type": "float32"}, "types differ"),
        (ops.accelerate, "float32", {"lhs_dilation": (2, 2), "rhs_dilation": (2, 2)}, "input dilation"),
    ],
)
def test_a_convolution_on_lax_says_why(wrap, dtype, options, words):
    function = functools.partial(
        lax.conv_general_dilated, window_strides=(2, 2), padding=[(1, 1)] * 2, **options
    )
    row = only_row(wrap(function), *(jax.ShapeDtypeStruct(s, dtype) for s in ((2, 3, 8, 8), (4, 3, 3, 3))))
    assert (row.method, row.count) == ("lax", 1) and words in row.note


def test_no_rows_and_wrong_calls():
    assert "need no convolution" in str(ops.explain(jnp.sin, X))
    with pytest.raises(ValueError, match="platform must be one of 'cpu', 'gpu', 'tpu', got 'cuda'"):
        ops.explain(layer, X, W, platform="cuda")
    with pytest.raises(TypeError, match="fn must be callable, got ndarray"):
        ops.explain(X, W)


def test_an_unused_sharded_argument_changes_nothing():
    sharded = jax.device_put(X, jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "d"), P("d")))
    arrays, function = (X, sharded, W), lambda x, _, w: layer(x, w)
    assert {only_row(function, *arrays).method} == lowered_methods(function, *arrays) == {"depthwise"}


def test_what_a_step_changes_in_place_counts_and_an_opaque_result_is_refused():
    def step(model, x):
        model["w"] -= jax.grad(lambda w: jnp.sin(layer(x, w)).sum())(model["w"])

    assert {row.part for row in ops.explain(step, {"w": W}, X).rows} == {"forward", "weight gradient"}
    with pytest.raises(TypeError, match="returns a SimpleNamespace, which JAX cannot look into"):
        ops.explain(lambda x, w: types.SimpleNamespace(y=layer(x, w)), X, W)
