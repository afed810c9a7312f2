"""Whole training steps: forward, backward, running statistics and an SGD update."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from benchmarks import pytorch
from benchmarks.libraries import ChannelsFirst, Flax, FlaxInBlocks, Handgrad, Initialiser, Library, PyTorch
from benchmarks.networks import NETWORKS, discriminator
from benchmarks.table import Table
from benchmarks.timing import ON_CPU, ROUNDS_OF_STEPS, Compiled, Mismatch, Timed, check, normal, race
from handgrad import ops

LEARNING_RATE = 1e-3
Network = Callable[[Any, Any], Any]
with_saveable = functools.partial(jax.checkpoint, policy=ops.saveable)
# Each library, with what goes around its loss.
WAYS: dict[str, Any] = {
    "Flax": (Flax,),
    "handgrad": (Handgrad,),
    "saveable": (Handgrad, with_saveable),
    "Flax, accelerate and saveable": (Flax, lambda loss: with_saveable(ops.accelerate(loss))),
    "Flax, dots_saveable": (
        Flax,
        functools.partial(jax.checkpoint, policy=jax.checkpoint_policies.dots_saveable),
    ),
    "Flax, a checkpoint for each block": (FlaxInBlocks,),
}


def against_rivals() -> None:
    columns = [
        "handgrad ms",
        "PyTorch ms",
        "Flax ms",
        "handgrad / PyTorch",
        "channels first / PyTorch",
        "Flax / accelerated Flax",
    ]
    table = Table("Training steps", columns)
    costs = {name: _measure(table, name, *case, penalty=False) for name, case in NETWORKS.items()}
    table.summarise()
    _measure(Table("A double gradient", columns), "R1 penalty", discriminator, (32, 32, 32, 3), penalty=True)
    columns = ["seconds", "seconds / Flax's", "scratch MB", "scratch / Flax's"]
    table = Table("Compiling those steps", columns)
    for name, (ours, flax) in costs.items():
        seconds, scratch = ours.compile_seconds, ours.scratch_bytes
        table.add(name, seconds, seconds / flax.compile_seconds, scratch / 1e6, scratch / flax.scratch_bytes)


def _measure(
    table: Table, name: str, network: Network, shape: Any, penalty: bool
) -> tuple[Compiled, Compiled]:
    training = Training(network, shape, "float32", penalty)

    def compiled(library: type[Library], wrap: Callable[..., Any] = lambda loss: loss) -> Compiled:
        jax.clear_caches()
        return training.in_jax(library, wrap)

    ours, flax, accelerated = compiled(Handgrad), compiled(Flax), compiled(Flax, ops.accelerate)
    steps = {"ours": ours, "first": compiled(ChannelsFirst), "flax": flax, "accelerated": accelerated}
    steps |= pytorch.in_both_formats(training.in_pytorch)
    training.check(name, steps, *((1e-3, 2e-2) if ON_CPU else (5e-2, 0.5)))
    flaxes = {name: steps.pop(name) for name in ("flax", "accelerated")}
    times = race(steps, ROUNDS_OF_STEPS) | race(flaxes)
    mine, theirs = times["ours"], pytorch.best(times)
    ratios = mine / theirs, times["first"] / theirs, times["flax"] / times["accelerated"]
    table.add(name, mine, theirs, times["flax"], *ratios)
    return ours, flax


class Training:
    """One network's step, from the same weights in each library. A step returns its loss and new weights."""

    def __init__(self, network: Network, shape: Any, dtype: str, penalty: bool = False) -> None:
        self.network, self.dtype, self.penalty = network, dtype, penalty
        self.x, self.initial = normal(*shape), Initialiser(network, shape)

    def call(self, library: type[Library], wrap: Callable[..., Any] = lambda loss: loss) -> tuple[Any, ...]:
        """The step, then its arguments."""
        loss = wrap(functools.partial(_loss, self.network, library, self.penalty))
        x = self.x if library.layout == "channels_last" else np.moveaxis(self.x, -1, 1)
        weights = self.initial.weights_for(library)
        return functools.partial(sgd_step, loss), weights, self.initial.stats, x.astype(self.dtype)

    def in_jax(self, library: type[Library], wrap: Callable[..., Any] = lambda loss: loss) -> Compiled:
        return Compiled(*self.call(library, wrap))

    def in_pytorch(self, last: bool) -> Callable[[], Any]:
        torch, (weights, stats) = pytorch.torch, self.initial.tensors(last)
        x = pytorch.tensor(np.moveaxis(self.x, -1, 1), last, getattr(torch, self.dtype)).requires_grad_(
            self.penalty
        )
        optimizer = torch.optim.SGD(jax.tree.leaves(weights), LEARNING_RATE)

        def step() -> Any:
            loss = torch.nn.functional.softplus(self.network(PyTorch(weights, stats), x).float()).mean()
            if self.penalty:
                loss = loss + len(x) * (torch.autograd.grad(loss, x, create_graph=True)[0] ** 2).sum()
            optimizer.zero_grad()
            loss.backward(inputs=jax.tree.leaves(weights))
            optimizer.step()
            return loss, weights

        return step

    def check(self, name: str, steps: Mapping[str, Timed], loss_tolerance: float, tolerance: float) -> float:
        """`check_updates` for these steps. Call this before any has run."""
        start, results = self.initial.for_pytorch(self.initial.made), []
        for step in steps.values():
            loss, weights, *_ = step()
            is_in_pytorch_order = all(
                w.shape == v.shape for w, v in zip(*map(jax.tree.leaves, (weights, start)))
            )
            results.append((loss, weights if is_in_pytorch_order else self.initial.for_pytorch(weights)))
        return check_updates(name, start, results, loss_tolerance, tolerance)


def check_updates(
    name: str, start: Any, results: list[Any], loss_tolerance: float, tolerance: float
) -> float:
    """Compares each step's loss and new weights with the first's, and returns the updates' largest distance.

    Rounding flips ReLUs, so updates are compared as one vector.
    """

    def flat(weights: Any) -> np.ndarray:
        arrays = (w.detach().cpu().numpy() if hasattr(w, "detach") else w for w in jax.tree.leaves(weights))
        return np.concatenate([np.ravel(array) for array in arrays])

    before = flat(start)
    losses, updates = zip(*((loss.item(), flat(weights) - before) for loss, weights in results))
    check(f"{name}'s loss", losses, losses[:1] * len(losses), loss_tolerance)
    distance = np.max([np.linalg.norm(u - updates[0]) for u in updates]) / np.linalg.norm(updates[0])
    if not distance <= tolerance:
        raise Mismatch(f"{name}: the updates differ by {distance:.1e}, more than {tolerance:.0e}")
    return float(distance)


def _loss(network: Network, library: type[Library], penalty: bool, weights: Any, stats: Any, x: Any) -> Any:
    def plain(x: Any) -> Any:
        layers = library(weights, stats)
        return jax.nn.softplus(network(layers, x).astype("float32")).mean(), layers.stats

    if not penalty:
        return plain(x)
    (loss, new_stats), dx = jax.value_and_grad(plain, has_aux=True)(x)
    return loss + len(x) * (dx**2).sum(), new_stats


def sgd_step(loss: Callable[..., Any], weights: Any, stats: Any, x: Any) -> Any:
    (value, stats), gradients = jax.value_and_grad(loss, has_aux=True)(weights, stats, x)
    return (
        value,
        jax.tree.map(lambda weight, gradient: weight - LEARNING_RATE * gradient, weights, gradients),
        stats,
    )
