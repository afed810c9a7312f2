"""One data-parallel update, under `jax.pmap`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from ...models._layers import Tensors
from ..tasks import Task
from .batches import Hand
from .processes import AXIS


class Learner(NamedTuple):
    """All that a step changes. Every device holds the same."""

    params: Tensors
    state: Tensors
    optimizer: Any

    def is_finite(self) -> bool:
        return all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(self))


def snapshot(learner: Learner) -> Learner:
    """A copy on one device, which outlives the next update. It does not wait for the device."""
    return jax.device_put(jax.tree.map(lambda x: x.addressable_data(0), learner), may_alias=False)


def make_update(task: Task, optimizer: optax.GradientTransformation) -> Callable[..., Any]:
    """`update(learner, hand, stop)` gives the next learner, the mean losses, and whether to stop."""
    settings = task.settings

    def update(learner: Learner, hand: Hand, stop: Array) -> tuple[Learner, Tensors, Array]:
        batch = (hand.mirrored() if settings.flip else hand).as_batch()

        def share_of_loss(params: Tensors) -> tuple[Array, tuple[Tensors, Tensors]]:
            parts, state = task.losses(params, learner.state, batch, None if settings.no_sync else AXIS)
            parts = {
                name: jnp.where(batch.mask, x, 0).sum() / settings.batch_size for name, x in parts.items()
            }
            parts["loss"] = jnp.asarray(sum(parts.values()))
            return parts["loss"], (parts, state)

        grads, (parts, state) = jax.grad(share_of_loss, has_aux=True)(learner.params)
        # Tensor by tensor, so that XLA can send the first gradients while it computes the others.
        grads, parts, stop = lax.psum((grads, parts, stop), AXIS)
        if settings.no_sync:
            share = batch.mask.sum() / settings.batch_size
            state = lax.psum({name: x * share for name, x in state.items()}, AXIS)
        updates, moments = optimizer.update(grads, learner.optimizer, learner.params)
        return Learner(optax.apply_updates(learner.params, updates), state, moments), parts, stop > 0

    return jax.pmap(update, AXIS, in_axes=(None, 0, 0), out_axes=None, donate_argnums=0)
