"""What is compiled: each function gives the counts of a forward pass with all its gradients."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import optax
from jax import ShapeDtypeStruct, lax

from benchmarks.layers import Layer, with_gradients
from benchmarks.libraries import Initialiser, Library
from benchmarks.networks import DEEP_NETWORKS
from benchmarks.steps import WAYS, Training, with_saveable
from handgrad import ops

from .chips import counts_for, mesh
from .counts import Counts

Network = Callable[[Any, Any], Any]


def layer(chip: str, case: Layer, way: str, channels_last: bool = True) -> Counts:
    """`way` is "handgrad", "accelerate" or "lax"."""
    operator = functools.partial(
        case.in_handgrad if way == "handgrad" else case.in_lax, channels_last=channels_last
    )
    function = with_gradients(ops.accelerate(operator) if way == "accelerate" else operator)
    return counts_for(chip, function, *(ShapeDtypeStruct(s, "bfloat16") for s in case.shapes(channels_last)))


def block(
    chip: str, network: Network, shape: Any, library: type[Library], dtype: str = "bfloat16", devices: int = 1
) -> Counts:
    """With several devices, each has a batch of `shape`, and the norms are synced."""
    initial, axis_name = Initialiser(network, shape), "devices" if devices > 1 else None
    weights = initial.weights_for(library)
    if library.layout == "channels_first":
        shape = (shape[0], shape[-1], *shape[1:-1])

    def forward(stats: Any, weights: Any, x: Any, axis_name: str | None = axis_name) -> Any:
        layers = library(weights, stats, axis_name)
        return network(layers, x), layers.stats

    def run(stats: Any, weights: Any, x: Any, dy: Any) -> Any:
        y, pullback, stats = jax.vjp(functools.partial(forward, stats), weights, x, has_aux=True)
        dweights, dx = pullback(dy)
        return stats, lax.psum(dweights, axis_name) if axis_name else dweights, y, dx

    x = ShapeDtypeStruct((devices * shape[0], *shape[1:]), dtype)
    dy, _ = jax.eval_shape(functools.partial(forward, axis_name=None), initial.stats, weights, x)
    arguments = initial.stats, weights, x, ShapeDtypeStruct(dy.shape, dy.dtype)
    if devices == 1:
        return counts_for(chip, run, *arguments)
    specs, team = (jax.P(), jax.P(), jax.P("devices"), jax.P("devices")), mesh(chip, devices)
    placed = (
        jax.tree.map(
            lambda a, s=spec: ShapeDtypeStruct(a.shape, a.dtype, sharding=jax.NamedSharding(team, s)), tree
        )
        for tree, spec in zip(arguments, specs)
    )
    return counts_for(
        chip, jax.shard_map(run, mesh=team, in_specs=specs, out_specs=specs, check_vma=False), *placed
    )


def training_step(chip: str, name: str, way: str) -> Counts:
    """Of one of the deep networks, in one of the `WAYS` to save memory."""
    step, *arguments = Training(*DEEP_NETWORKS[name], "bfloat16").call(*WAYS[way])
    return counts_for(chip, step, *arguments)


def shipped_step(chip: str, model: Any, shape: Any, is_lean: bool, **architecture: Any) -> Counts:
    params, state = jax.eval_shape(functools.partial(model.init, **architecture), jax.random.key(0))
    apply = functools.partial(model.apply, training=True)
    return _step(chip, with_saveable(apply) if is_lean else apply, params, state, shape)


def library_step(chip: str, network: Network, shape: Any, library: type[Library]) -> Counts:
    def apply(weights: Any, stats: Any, x: Any) -> Any:
        layers = library(weights, stats, None)
        return network(layers, x)[:, 0, 0].astype("float32"), layers.stats

    initial = Initialiser(network, shape)
    return _step(chip, apply, initial.made, initial.stats, shape)


def _step(chip: str, apply: Callable[..., Any], params: Any, state: Any, shape: Any) -> Counts:
    """A classifier's loss, its new statistics and an SGD update."""

    def loss(params: Any, state: Any, x: Any, labels: Any) -> Any:
        logits, state = apply(params, state, x)
        return optax.softmax_cross_entropy(logits, jax.nn.one_hot(labels, logits.shape[-1])).mean(), state

    def step(params: Any, *others: Any) -> Any:
        results, gradients = jax.value_and_grad(loss, has_aux=True)(params, *others)
        return results, jax.tree.map(lambda weight, gradient: weight - 1e-3 * gradient, params, gradients)

    return counts_for(
        chip, step, params, state, ShapeDtypeStruct(shape, "bfloat16"), ShapeDtypeStruct(shape[:1], "int32")
    )
