"""One data-parallel update, and predictions on held-out examples, under `jax.pmap`."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from ...models._layers import Tensors
from ..tasks import Batch, Task
from .batches import Dealer

AXIS = "devices"


class Learner(NamedTuple):
    """All that a step changes. Every device holds the same."""

    params: Tensors
    state: Tensors
    optimizer: Any


def replicate(learner: Learner, devices: int) -> Learner:
    """Places it as `update` returns it, so that the second step does not compile again."""
    mesh = jax.sharding.Mesh(np.array(jax.local_devices()[:devices]), (AXIS,))
    return jax.device_put(learner, jax.NamedSharding(mesh, jax.P()))


def make_update(task: Task, optimizer: optax.GradientTransformation) -> Callable[..., Any]:
    """`update(learner, batch, stop)` gives the next learner, the mean losses, and whether to stop."""
    settings = task.settings

    def update(learner: Learner, batch: Batch, stop: Array) -> tuple[Learner, Tensors, Array]:
        def share_of_loss(params: Tensors) -> tuple[Array, tuple[Tensors, Tensors]]:
            parts, state = task.losses(params, learner.state, batch, None if settings.no_sync else AXIS)
            parts = {
                name: jnp.where(batch.mask, x, 0).sum() / settings.batch_size for name, x in parts.items()
            }
            parts["loss"] = jnp.asarray(sum(parts.values()))
            return parts["loss"], (parts, state)

        grads, (parts, state) = jax.grad(share_of_loss, has_aux=True)(learner.params)
        flat, unravel = ravel_pytree((grads, parts, stop))  # one collective, not one per tensor
        grads, parts, stop = unravel(lax.psum(flat, AXIS))
        if settings.no_sync:
            flat, unravel = ravel_pytree(state)
            state = unravel(lax.psum(flat * (batch.mask.sum() / settings.batch_size), AXIS))
        updates, moments = optimizer.update(grads, learner.optimizer, learner.params)
        return Learner(optax.apply_updates(learner.params, updates), state, moments), parts, stop > 0

    return jax.pmap(update, AXIS, in_axes=(None, 0, 0), out_axes=None, donate_argnums=0)


class Evaluator:
    """Each device predicts its share of the held-out examples, and every process gets all results."""

    def __init__(self, task: Task, dealer: Dealer) -> None:
        def predict(params: Tensors, state: Tensors, batch: Batch) -> tuple[Batch, Array]:
            return lax.all_gather((batch, task.predict(params, state, batch)), AXIS, tiled=True)

        self._task, self._dealer = task, dealer
        self._predict = jax.pmap(predict, AXIS, in_axes=(None, None, 0), out_axes=None)
        roomy = max(task.settings.batch_size, (1 << 16) // math.prod(task.dataset.shape[:-1]))
        self._batch_size = min(roomy, max(task.dataset.held_out.size, task.shown))

    def score(self, learner: Learner) -> float:
        batches = self._predictions(learner, range(self._task.dataset.held_out.size))
        return self._task.score(np.concatenate([self._task.tally(*pair) for pair in batches]))

    def examples(self, learner: Learner) -> tuple[Batch, np.ndarray]:
        """A few examples from all over the held-out set, and the model's outputs for them."""
        shown, size = self._task.shown, self._task.dataset.held_out.size
        numbers = range(shown) if self._task.noise_size else range(0, size, max(size // shown, 1))[:shown]
        return jax.tree.map(lambda *parts: np.concatenate(parts), *self._predictions(learner, numbers))

    def _predictions(self, learner: Learner, numbers: Sequence[int]) -> Iterator[tuple[Batch, np.ndarray]]:
        for start in range(0, len(numbers), self._batch_size):
            dealt = self._dealer.held_out(numbers[start : start + self._batch_size], self._batch_size)
            batch, outputs = jax.device_get(self._predict(learner.params, learner.state, dealt))
            yield Batch(*(field[batch.mask] for field in batch)), outputs[batch.mask]
