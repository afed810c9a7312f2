"""Whole training steps: forward, backward, running statistics and an SGD update."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from benchmarks import pytorch
from benchmarks.libraries import Flax, Handgrad, Initialiser, PyTorch
from benchmarks.networks import NETWORKS, discriminator
from benchmarks.table import Table
from benchmarks.timing import Compiled, Timed, check, normal, race
from handgrad import ops

LEARNING_RATE = 1e-3
Network = Callable[[Any, Any], Any]


def against_rivals() -> None:
    columns = ["handgrad ms", "PyTorch ms", "Flax ms", "handgrad / PyTorch", "Flax / accelerated Flax"]
    table = Table("Training steps", columns)
    costs = {name: _measure(table, name, *case, penalty=False) for name, case in NETWORKS.items()}
    table.summarise()
    _measure(Table("A double gradient", columns), "R1 penalty", discriminator, (32, 32, 32, 3), penalty=True)
    table = Table("Compiling those steps", ["handgrad s", "Flax s", "handgrad scratch MB", "Flax scratch MB"])
    for name, pair in costs.items():
        table.add(
            name, *(step.compile_seconds for step in pair), *(step.scratch_bytes / 1e6 for step in pair)
        )


def _measure(
    table: Table, name: str, network: Network, shape: Any, penalty: bool
) -> tuple[Compiled, Compiled]:
    x, initial = normal(*shape), Initialiser()
    network(initial, x)

    def compiled(library: type[Handgrad], wrap: Callable[..., Any] = lambda loss: loss) -> Compiled:
        jax.clear_caches()
        loss = wrap(functools.partial(_loss, network, library, penalty))
        return Compiled(functools.partial(_step, loss), initial.made, initial.stats, x)

    ours, flax, accelerated = compiled(Handgrad), compiled(Flax), compiled(Flax, ops.accelerate)
    rivals = pytorch.in_both_formats(functools.partial(_torch_step, network, initial, x, penalty))
    for step in (flax, accelerated, *rivals.values()):
        check(name, step()[0].item(), ours()[0], 1e-3 if jax.default_backend() == "cpu" else 5e-2)
    times = race({"ours": ours, "flax": flax, "accelerated": accelerated, **rivals})
    mine, theirs = times["ours"], pytorch.best(times)
    table.add(name, mine, theirs, times["flax"], mine / theirs, times["flax"] / times["accelerated"])
    return ours, flax


def _loss(network: Network, library: type[Handgrad], penalty: bool, weights: Any, stats: Any, x: Any) -> Any:
    def plain(x: Any) -> Any:
        layers = library(weights, stats)
        return jax.nn.softplus(network(layers, x)).mean(), layers.stats

    if not penalty:
        return plain(x)
    (loss, new_stats), dx = jax.value_and_grad(plain, has_aux=True)(x)
    return loss + len(x) * (dx**2).sum(), new_stats


def _step(loss: Callable[..., Any], weights: Any, stats: Any, x: Any) -> Any:
    (value, stats), gradients = jax.value_and_grad(loss, has_aux=True)(weights, stats, x)
    return (
        value,
        jax.tree.map(lambda weight, gradient: weight - LEARNING_RATE * gradient, weights, gradients),
        stats,
    )


def _torch_step(network: Network, initial: Initialiser, x: Any, penalty: bool, last: bool) -> Timed:
    torch, (weights, stats) = pytorch.torch, initial.tensors(last)
    x = pytorch.tensor(np.moveaxis(x, -1, 1), last).requires_grad_(penalty)
    optimizer = torch.optim.SGD(jax.tree.leaves(weights), LEARNING_RATE)

    def step() -> Any:
        loss = torch.nn.functional.softplus(network(PyTorch(weights, stats), x)).mean()
        if penalty:
            loss = loss + len(x) * (torch.autograd.grad(loss, x, create_graph=True)[0] ** 2).sum()
        optimizer.zero_grad()
        loss.backward(inputs=jax.tree.leaves(weights))
        optimizer.step()
        return (loss,)

    return step
