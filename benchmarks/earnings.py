"""What each of a CPU's convolution methods earns: real layers' times without it, over those with it."""

import collections
from typing import Any

import jax

from benchmarks import published
from benchmarks.layers import listed_layers, slow_on_cpu_layers, with_gradients
from benchmarks.table import Table
from benchmarks.timing import Compiled, check, geometric_mean, normal, race
from handgrad import ops

TRIED = 4  # of a method's layers, evenly spaced


def without_each() -> None:
    users = collections.defaultdict(list)
    for layer in [*published.LAYERS, *listed_layers(), *slow_on_cpu_layers()]:
        arrays = (jax.ShapeDtypeStruct(shape, "float32") for shape in layer.shapes())
        for name in {
            name for row in ops.explain(with_gradients(layer.in_handgrad), *arrays).rows for name in row.chain
        }:
            users[name].append(layer)
    table = Table(
        "Each method taken out", ["layers", "without / with: mean", "without / with: largest", "on"]
    )
    for name, layers in sorted(users.items()):
        tried = layers[:: max((len(layers) - 1) // (TRIED - 1), 1)]
        gains = {layer.name: gain(name, layer) for layer in tried}
        best = max(gains, key=gains.__getitem__)
        table.add(name, str(len(layers)), geometric_mean(gains.values()), gains[best], best)


def gain(method: str, layer: Any) -> float:
    arrays, programs = [normal(*shape) for shape in layer.shapes()], {}
    for name, without in (("with", []), ("without", [method])):
        with ops.methods(without=without):
            programs[name] = Compiled(with_gradients(layer.in_handgrad), *arrays)
    check(layer.name, *(program() for program in programs.values()), 1e-3)
    times = race(programs, published.ROUNDS)
    return times["without"] / times["with"]
