"""The rules' own methods on published layers, on every count of groups, and under `vmap`."""

import functools
import itertools
import math

import jax
import numpy as np
import pytest

import reference
from benchmarks.layers import published_layers, with_gradients
from every_method import assert_within, each_way, whole_numbers
from handgrad import ops

pytestmark = pytest.mark.no_cover  # the drawn problems must reach every branch on their own

PUBLISHED = published_layers()
SPECIAL = [
    n for n, row in enumerate(PUBLISHED) if row["groups"] > 1 or row["transposed"] or len(row["size"]) != 2
]
# Without --whole, this share of each list is checked.
SHARE = 1 / 10


def sample(config, items, count=None):
    """Seeded, so that all workers agree."""
    count = math.ceil((count or len(items)) * (1 if config.option.whole else SHARE))
    return sorted(np.random.default_rng(config.option.seed).choice(items, count, replace=False).tolist())


def pytest_generate_tests(metafunc):
    config, ordinary = metafunc.config, sorted(set(range(len(PUBLISHED))) - set(SPECIAL))
    rows = sample(config, SPECIAL) + sample(config, ordinary, min(40 * config.option.scale, len(ordinary)))
    for name, items in {
        "row": rows,
        "groups": sample(config, range(1, 65)),
        "mapped": sample(config, range(1, 51)),
    }.items():
        if name in metafunc.fixturenames:
            metafunc.parametrize(name, items)


def check(rng, x_shape, w_shape, options, platforms, transposed=False):
    """A transposed layer's input is the y of these shapes."""
    x, w = whole_numbers(rng, x_shape), whole_numbers(rng, w_shape)
    y = reference.conv(x, w, **options)
    dy = np.sign(y) + whole_numbers(rng, y.shape)
    dx, dw = reference.conv_grads(x, w, dy, **options)
    given, expected = ((dy, w, x), (y, dw, dx)) if transposed else ((x, w, dy), (dx, dw, y))
    operator = functools.partial(ops.conv_transpose, output_size=x_shape[2:]) if transposed else ops.conv

    run = with_gradients(functools.partial(operator, **options))
    arrays = [array.astype(np.float32) for array in given]
    for way, program in each_way(run, *arrays, by_platform=False, platforms=platforms, forcing=False):
        for found, wanted in zip(program(*arrays), expected):
            assert_within(found, wanted, 2e-5 * np.abs(wanted).max() * ("winograd" in way), way)


def test_a_published_layer(row, rng):
    layer = PUBLISHED[row]
    size, kernel, groups = layer["size"], layer["kernel"], layer["groups"]
    inputs, outputs = layer["inputs"], layer["outputs"]
    options = {"stride": layer["stride"], "dilation": layer["dilation"], "groups": groups}
    options["padding"] = [(cells, cells) for cells in layer["padding"]]
    if layer["transposed"]:
        axes = zip(
            size, kernel, *(layer[name] for name in ("stride", "dilation", "padding", "output_padding"))
        )
        size = [(n - 1) * s + d * (k - 1) + 1 - 2 * p + more for n, k, s, d, p, more in axes]
        inputs, outputs = outputs, inputs
    w_shape = (outputs, inputs // groups, *kernel)
    check(rng, (2, inputs, *size), w_shape, options, ["cpu"], layer["transposed"])

    # A CPU runs the other platforms' forms as dense layers, so they get less of the image, by whole strides.
    axes = zip(size, kernel, layer["stride"], layer["dilation"])
    cropped = [n - max(n - d * k - 2 * s, 0) // s * s for n, k, s, d in axes]
    has_narrow_groups = 1 < groups < inputs  # or a TPU's form is lax's own
    platforms = ["gpu", "tpu"] if has_narrow_groups else ["gpu"]
    check(rng, (1, inputs, *cropped), w_shape, options, platforms, layer["transposed"])


def test_a_count_of_groups(groups, rng):
    for channels, platforms in ((4, ["cpu", "tpu"]), (int(rng.choice([1, 2, 3, 6, 8, 12])), ["cpu", "gpu"])):
        stride = int(rng.integers(1, 3))
        options = {"stride": [stride] * 2, "padding": [(1, 1)] * 2, "dilation": [1, 1], "groups": groups}
        check(rng, (2, groups * channels, 6, 5), (groups * channels, channels, 3, 3), options, platforms)


def test_a_count_of_mapped_examples(mapped, rng):
    """Per-example gradients of a shared weight, and an ensemble with a weight each."""
    options = {"stride": [1, 1], "padding": [(1, 1)] * 2, "dilation": [1, 1], "groups": 1}
    channels = 8 if mapped % 2 else int(rng.choice([2, 4, 6, 8]))
    xs, dys = (whole_numbers(rng, (mapped, 1, channels, 6, 5)) for _ in range(2))
    ws = whole_numbers(rng, (mapped, channels, channels, 3, 3))

    run = with_gradients(functools.partial(ops.conv, **options))
    for weights, axis in ((ws[0], None), (ws, 0)):
        arrays = [array.astype(np.float32) for array in (xs, weights, dys)]
        triples = zip(xs, itertools.repeat(weights) if axis is None else weights, dys)
        expected = [
            (*reference.conv_grads(x, w, dy, **options), reference.conv(x, w, **options))
            for x, w, dy in triples
        ]
        for found, wanted in zip(jax.jit(jax.vmap(run, (0, axis, 0)))(*arrays), zip(*expected)):
            assert_within(found, np.stack(wanted), 0, f"weights mapped along {axis}")
