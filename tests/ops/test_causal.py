"""`causal_conv`: packed documents, chunks with a state, and time that is split among devices."""

import functools
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AxisType

import reference
from every_method import each_way
from handgrad import ops
from support import assert_close, normal, value_and_grads

layer = functools.partial(ops.causal_conv, activation=jax.nn.silu)
# With ids that come back, documents of one token, and at 4 parts, starts inside a halo and on a border.
IDS = np.array(
    [[7, 7, 7, 7, 7, -1, 7, 7, 7, 7, 0, 0, 0, 0, 0, 0], [0] * 4 + [1] * 8 + [0, 1, 0, 0], [3] * 16]
)


def draw(batch, channels, length, taps=4, dilation=1, dtype="float32", seed=0):
    """x, the weight, the bias and the state; then the cotangents of y and of the last state."""
    x, state = (batch, channels, length), (batch, channels, (taps - 1) * dilation)
    arrays = normal(seed, x, (channels, 1, taps), channels, state, x, state, dtype=jnp.dtype(dtype))
    return arrays[:4], tuple(arrays[4:])


def by_reference(arrays, cotangents, **options):
    return reference.causal_conv(*(a.astype(float) for a in (*arrays, *cotangents)), silu=True, **options)


def channels_last(x, weight, bias, state, **options):
    return tuple(each.mT for each in layer(x.mT, weight, bias, state.mT, layout="NLC", **options))


@pytest.mark.parametrize(
    ("function", "dtype", "correlation"),
    [
        (layer, "float32", 0),
        (channels_last, "float32", 1),
        (channels_last, "bfloat16", 1),
        (layer, "float16", 0),
    ],
)
def test_a_real_layer_against_the_reference(function, dtype, correlation):
    arrays, (dy, dlast) = draw(2, 768, 2048, dtype=dtype)
    ids = (np.random.default_rng(0).random((2, 2048)) < 0.01).cumsum(1)
    options, cotangents = {"segment_ids": ids, "lengths": [2048, 1500]}, (dy + arrays[0] * correlation, dlast)
    found = value_and_grads(functools.partial(function, **options), arrays, cotangents)
    assert {leaf.dtype for leaf in jax.tree.leaves(found)} == {jnp.dtype(dtype)}
    expected = by_reference(arrays, cotangents, **options)
    assert_close(found, expected, max(float(jnp.finfo(dtype).eps), 2e-6))
    # y is rounded only once.
    np.testing.assert_allclose(np.asarray(found[0][0], float), expected[0], float(jnp.finfo(dtype).eps), 1e-5)


def test_the_weights_gradient_is_summed_and_returned_in_float32():
    x, w = np.ones((1, 4112, 2), jnp.bfloat16), np.ones((2, 1, 3), "float32")

    def gradients(x, w):
        return jax.vjp(
            lambda *a: layer(x, *a, activation=abs, layout="NLC", dtype=x.dtype)[0], w, w[:, 0, 0]
        )[1](x)

    for way, program in each_way(gradients, x, w, by_platform=False):
        assert [each.tolist() for each in program(x, w)] == [[[[4110, 4111, 4112]]] * 2, [4112] * 2], way


@pytest.mark.parametrize("activation", [None, jax.nn.silu])
def test_the_backward_pass_keeps_only_the_inputs(activation):
    arrays, _ = draw(3, 5, 16, dtype="bfloat16")
    function = functools.partial(layer, segment_ids=IDS, lengths=np.array([16, 3, 9]), activation=activation)
    kept = jax.tree.leaves(jax.eval_shape(lambda *arrays: jax.vjp(function, *arrays)[1], *arrays))
    assert (
        0 < sum(a.size * a.dtype.itemsize for a in kept) <= sum(a.nbytes for a in arrays) + 4 * (IDS.size + 3)
    )


@pytest.mark.usefixtures("x64", "quick_compiles")
class TestProperties:
    @pytest.mark.parametrize("dilation", [1, 2])
    def test_a_packed_row_is_its_documents_run_alone(self, dilation):
        def alone(x, w, bias, state):
            starts, results = np.flatnonzero(np.diff(IDS[0])) + 1, []
            for number, document in enumerate(jnp.split(x, starts, 2)):
                y, last = layer(document, w, bias, None if number else state, dilation=dilation)
                results.append(y)
            return jnp.concatenate(results, 2), last

        arrays, cotangents = draw(1, 3, 16, dilation=dilation, dtype="float64")
        packed = functools.partial(layer, segment_ids=IDS[:1], dilation=dilation)
        assert_close(value_and_grads(packed, arrays, cotangents), value_and_grads(alone, arrays, cotangents))

    @pytest.mark.parametrize("seed", range(4))
    def test_any_cutting_into_chunks_gives_the_whole(self, seed):
        rng = np.random.default_rng(seed)
        taps, dilation = rng.integers([2, 1], [6, 3]).tolist()
        cuts, lengths = [0, *sorted(rng.integers(1, 16, 2).tolist()), 15, 16], rng.integers(0, 17, 3)
        lengths[seed % 3] = 16

        def in_chunks(x, w, bias, state):
            results = []
            for start, stop in itertools.pairwise(cuts):
                goes_on = (IDS[:, start] == IDS[:, max(start - 1, 0)]) | (lengths <= start)
                options = {
                    "segment_ids": IDS[:, start:stop],
                    "lengths": (lengths - start).clip(0, stop - start),
                }
                state = jnp.where(goes_on[:, None, None], state, 0)
                y, state = layer(x[..., start:stop], w, bias, state, dilation=dilation, **options)
                results.append(y)
            return jnp.concatenate(results, 2), state

        arrays, cotangents = draw(3, 2, 16, taps, dilation, "float64", seed)
        expected = by_reference(arrays, cotangents, segment_ids=IDS, lengths=lengths, dilation=dilation)
        assert_close(value_and_grads(in_chunks, arrays, cotangents), expected)

    def test_decoding_in_a_scan(self):
        def decode(x, w, bias, state):
            last, y = lax.scan(
                lambda state, token: layer(token, w, bias, state)[::-1], state, x.T[..., None].swapaxes(1, 2)
            )
            return jnp.moveaxis(y[..., 0], 0, 2), last

        arrays, cotangents = draw(2, 3, 9, dtype="float64")
        assert_close(value_and_grads(decode, arrays, cotangents), by_reference(arrays, cotangents))

    def test_without_packing_it_is_conv(self):
        (x, w, bias, _), _ = draw(2, 3, 9, dtype="float64")
        x, w = x + 1j * x[::-1], w - 2j * w[::-1]

        def ours(x, w):
            return ops.causal_conv(x, w.T, bias, dilation=2, kernel_layout="LIO")[0]

        conv = functools.partial(ops.conv, bias=bias, padding="causal", dilation=2, groups=3)
        assert_close(value_and_grads(ours, (x, w), x), value_and_grads(conv, (x, w), x))
        assert_close(ours(x[0], w), conv(x[0], w))

    def test_linear_transpose(self):
        (x, w, *_), (dy, _) = draw(3, 2, 16, dtype="float64")

        def linear(x):
            return ops.causal_conv(x, w, segment_ids=IDS)[0]

        assert_close(jax.linear_transpose(linear, x)(dy), value_and_grads(linear, [x], dy)[1])

    @pytest.mark.parametrize(("batch", "length", "taps"), [(0, 5, 3), (2, 0, 3), (2, 5, 1)])
    def test_no_rows_no_tokens_or_no_history(self, batch, length, taps):
        arrays, cotangents = draw(batch, 3, length, taps, dtype="float64")
        options = {"segment_ids": IDS[:batch, :length], "lengths": np.full(batch, length)}
        found = value_and_grads(functools.partial(layer, **options), arrays, cotangents)
        assert_close(found, by_reference(arrays, cotangents, **options))

    def test_a_symbolic_length(self):
        def run(arrays, cotangents, ids):
            return value_and_grads(
                functools.partial(layer, segment_ids=ids, lengths=ids[:, 0]), arrays, cotangents
            )

        shapes = ["n, _, t", "...", "...", "n, ..."], ("n, _, t", "n, ..."), "n, t"
        exported = jax.export.export(jax.jit(run))(
            *jax.export.symbolic_args_specs((*draw(3, 2, 16), IDS), shapes)
        )
        for length in (2, 16):
            ids, data = IDS[:, :length], draw(3, 2, length)
            expected = by_reference(*data, segment_ids=ids, lengths=ids[:, 0].clip(0, length))
            assert_close(exported.call(*data, ids), expected, 1e-5)

    def test_an_activation_may_have_parameters(self):
        (x, w, *_), _ = draw(2, 3, 5, dtype="float64")
        held = {}

        def activation(z):
            return jnp.where(z < 0, held["slope"] * z, z)

        def total(slope):
            held["slope"] = slope
            return layer(x, w, activation=activation)[0].sum()

        z = ops.causal_conv(x, w)[0]
        for slope in (0.1, 0.5):
            assert_close(
                jax.value_and_grad(total)(slope), (jax.nn.leaky_relu(z, slope).sum(), z.clip(max=0).sum())
            )


def test_the_state_holds_raw_inputs_in_their_own_type():
    x, w = np.full((1, 2, 5), 1 + 2**-12, "float32"), np.ones((2, 1, 3), "float32")
    y, state = ops.causal_conv(x, w, dtype="bfloat16")
    assert y.dtype == jnp.bfloat16 and (state == x[..., 3:]).all()
    y, state = ops.causal_conv(x.astype(jnp.bfloat16), w)
    assert (y.dtype, state.dtype) == (jnp.float32, jnp.bfloat16)


@pytest.mark.parametrize("function", [layer, channels_last], ids=["channels first", "channels last"])
def test_a_nan_stays_in_its_document_and_one_in_the_padding_does_nothing(function):
    def run(arrays, cotangents):
        return value_and_grads(
            functools.partial(function, segment_ids=IDS, lengths=lengths), arrays, cotangents
        )

    def spoiled(tokens):
        x, dy = (np.where(tokens[:, None], np.nan, array) for array in (arrays[0], cotangents[0]))
        return [x, *arrays[1:]], (dy, cotangents[1])

    (arrays, cotangents), lengths = draw(3, 2, 16), np.array([12, 15, 0])
    is_padding, is_next_door = np.arange(16) >= lengths[:, None], np.isin(IDS, (-1, 1))
    for way, program in each_way(run, arrays, cotangents, by_platform=False):
        (y, last), (dx, _, _, dstate) = clean = program(arrays, cotangents)
        jax.tree.map(
            functools.partial(np.testing.assert_array_equal, err_msg=way),
            program(*spoiled(is_padding)),
            clean,
        )
        results, gradients = program(*spoiled(is_next_door))
        wanted = (np.where((is_next_door & ~is_padding)[:, None], np.nan, array) for array in (y, dx))
        for found, expected in zip((*results, *gradients[::3]), (next(wanted), last, next(wanted), dstate)):
            np.testing.assert_array_equal(found, expected, way)


@pytest.mark.usefixtures("x64", "quick_compiles")
class TestDevices:
    @pytest.mark.parametrize("lengths", [None, np.array([9, 8, 0])], ids=["whole rows", "padded"])
    def test_time_on_a_mapped_axis(self, lengths):
        def in_parts(x, *others):
            def part(x, ids):
                return layer(x, *others, segment_ids=ids, lengths=lengths, split_over="time")

            y, last = jax.vmap(part, (2, 1), (2, None), "time")(x.reshape(3, 2, 4, 4), IDS.reshape(3, 4, 4))
            return y.reshape(x.shape), last

        data = draw(3, 2, 16, dtype="float64")
        assert_close(value_and_grads(in_parts, *data), by_reference(*data, segment_ids=IDS, lengths=lengths))

    @pytest.mark.parametrize(
        ("kind", "shape", "spec", "split_over"),
        [
            (AxisType.Auto, (4, 1), P(None, None, "a"), "a"),
            (AxisType.Explicit, (4, 1), P(None, None, "a"), "a"),
            (AxisType.Explicit, (2, 2), P("b", None, "a"), "a"),
            (AxisType.Explicit, (2, 2), P("a", "b"), None),
            (AxisType.Auto, (2, 2), P("a", "b"), None),
        ],
    )
    def test_a_mesh_gathers_nothing(self, kind, shape, spec, split_over):
        def step(x, *others):
            def loss(*arrays):
                y, last = layer(*arrays, segment_ids=IDS[:2], lengths=lengths, split_over=split_over)
                return (y**2).sum() / 2 + last.sum(), (y, last)

            return jax.grad(loss, range(4), has_aux=True)(x, *others)[::-1]

        (arrays, (dy, dlast)), lengths = draw(2, 2, 16, dtype="float64"), np.array([11, 16])
        options = {"segment_ids": IDS[:2], "lengths": lengths}
        expected = by_reference(
            arrays, (by_reference(arrays, (dy, dlast), **options)[0], dlast**0), **options
        )
        with jax.set_mesh(jax.make_mesh(shape, ("a", "b"), (kind,) * 2)):
            arrays = jax.device_put(arrays, [spec, P(spec[1]), P(spec[1]), P(*spec[:2])])
            program = jax.jit(step).lower(*arrays).compile()
        found = program(*arrays)
        assert_close(found, expected)
        assert found[0][0].sharding.is_equivalent_to(arrays[0].sharding, 3)
        assert not re.search("all-to-all|all-gather", program.as_text())

    def test_split_time_with_no_ids_and_no_state(self):
        (x, w, *_), _ = draw(1, 2, 16, dtype="float64")
        mesh, specs = jax.make_mesh((4,), ("time",), (AxisType.Auto,)), (P(None, None, "time"), P())
        split = jax.shard_map(
            functools.partial(layer, split_over="time"), mesh=mesh, in_specs=specs, out_specs=specs
        )
        cotangents = x, x[..., :3]
        assert_close(value_and_grads(split, (x, w), cotangents), value_and_grads(layer, (x, w), cotangents))


def test_tune_checks_every_candidate():
    def step(x, w):
        return jax.grad(lambda w: ops.causal_conv(x, w, layout="NLC")[0].sum())(w)

    (row,) = ops.tune(step, *normal(0, (2, 32, 8), (8, 1, 3), dtype="float32")).rows
    assert (row.operator, row.part) == ("causal_conv", "weight gradient")
    assert set(row.errors) == {"plain", "grouped", "strips", "taps", "chunks"} and not row.dropped
