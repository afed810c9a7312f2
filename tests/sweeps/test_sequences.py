"""Every method of `causal_conv`, on drawn packings, against the reference."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import reference
from every_method import assert_within, each_way, log_uniform, whole_numbers
from handgrad import ops

# The layout, the ranges of the channels, of the length in sixteens and of the kernel, and what is given.
SEQUENCES = {
    "packed": ("NLC", (200, 600), (20, 40), (3, 4), {"segment_ids", "lengths", "state"}),
    "packed, channels first": ("NCL", (200, 600), (20, 40), (2, 5), {"segment_ids", "state"}),
    "one document": ("NLC", (1, 40), (3, 20), (2, 5), set()),
    "long kernel": ("NCL", (8, 40), (6, 20), (9, 12), {"state"}),
    "shorter than the kernel": ("NLC", (1, 40), None, (5, 7), {"segment_ids", "lengths", "state"}),
}


@pytest.mark.drawn
@pytest.mark.parametrize("name", SEQUENCES)
def test_causal_conv(name, number, rng):
    """On whole numbers, so that every method must be exact in float32."""
    layout, channels, sixteens, taps, given = SEQUENCES[name]
    batch, channels, taps, dilation = (log_uniform(rng, *each) for each in ((2, 3), channels, taps, (1, 3)))
    length, history = (
        16 * log_uniform(rng, *sixteens) if sixteens else rng.integers(1, 5),
        (taps - 1) * dilation,
    )
    x, dy, state, dlast = (
        whole_numbers(rng, (batch, channels, n)) for n in (length, length, history, history)
    )
    w, bias, state = (
        whole_numbers(rng, (channels, 1, taps)),
        whole_numbers(rng, channels),
        state * ("state" in given),
    )
    dy += rng.integers(2) * np.sign(x)
    options = {
        "segment_ids": (rng.random((batch, length)) < 0.3).cumsum(1) % 2 - 1,
        "lengths": rng.integers(0, length + 1, batch),
    }
    options = {name: value for name, value in options.items() if name in given} | {"dilation": dilation}
    expected = reference.causal_conv(x, w, bias, state, dy, dlast, **options)

    def laid_out(*arrays):
        return tuple(array.mT if layout == "NLC" else array for array in arrays)

    def layer(x, w, bias, state):
        x, state = laid_out(x, state)
        return laid_out(
            *ops.causal_conv(x, w, bias, state if "state" in given else None, layout=layout, **options)
        )

    def run(dy, dlast, *arrays):
        results, pullback = jax.vjp(layer, *arrays)
        return *results, *pullback((dy, dlast))[: 3 + ("state" in given)]

    arrays = [array.astype("float32") for array in (dy, dlast, x, w, bias, state)]
    for way, program in each_way(run, *arrays, by_platform=False):
        for found, wanted in zip(program(*arrays), expected):
            assert_within(found, wanted, 0, f"{x.shape}, {taps} taps, dilation {dilation}, {way}")


@pytest.mark.drawn
def test_a_weight_gradient_for_each_example(number, rng):
    (x, dy), w = whole_numbers(rng, (2, log_uniform(rng, 2, 9), 32, 5)), whole_numbers(rng, (5, 1, 3))
    ids, empty = rng.integers(2, size=x.shape[:2]), np.zeros((1, 5, 2))

    def gradient(x, dy, ids):
        return jax.grad(lambda w: jnp.vdot(ops.causal_conv(x, w, segment_ids=ids, layout="LC")[0], dy))(w)

    expected = [
        reference.causal_conv(a.T[None], w, np.zeros(5), empty, b.T[None], empty, segment_ids=[own])[3]
        for a, b, own in zip(x, dy, ids)
    ]
    for way, program in each_way(jax.vmap(gradient), x, dy, ids, by_platform=False):
        assert_within(program(x, dy, ids), np.stack(expected), 0, way)
