"""Attaches a hand-derived gradient to a function, in a way that every JAX transform accepts."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.custom_derivatives import SymbolicZero

from . import xla

# (options, inputs, output, the output's cotangent) -> one cotangent or None per input
Gradients = Callable[[Any, Sequence[Array], Any, Any], Sequence[Array | None]]


def hand_derived(
    function: Callable[..., Any], gradients: Gradients, *, linear: bool = False
) -> Callable[..., Any]:
    """Returns `function(options, *arrays)` with `gradients` as its source of derivatives.

    The rule goes in a `custom_vjp`, which has no forward mode. But a pullback is linear, and its transpose
    is the pushforward, so a `custom_jvp` around it serves both modes from the one rule.

    So `gradients` must be linear in the cotangent: `ct * where(ok, f, 0)`, not `where(ok, ct * f, 0)`.
    It may compute every input's gradient, since transposing drops those that nobody asked for.

    `linear` says that `function` is linear in each array, and that JAX can transpose it. A `custom_vjp`
    cannot be transposed, so it then stays out of the program until that is differentiated.
    """

    def forward(options: Any, *inputs: Array) -> tuple[Any, Any]:
        output = operator(options, *inputs)  # not `function`: higher orders differentiate this call
        return output, (inputs, output)

    def backward(options: Any, saved: Any, cotangent: Any) -> tuple[Array | None, ...]:
        inputs, output = saved
        return tuple(gradients(options, inputs, output, cotangent))

    def pushforward(options: Any, inputs: Sequence[Array], tangents: Sequence[Any]) -> tuple[Any, Any]:
        moving = {index: t for index, t in enumerate(tangents) if not isinstance(t, SymbolicZero)}

        def of_moving(values: dict[int, Array]) -> Any:
            return reverse_only(options, *(values.get(index, fixed) for index, fixed in enumerate(inputs)))

        output, pullback = jax.vjp(of_moving, {index: inputs[index] for index in moving})
        return output, jax.linear_transpose(pullback, output)((moving,))[0]

    def with_pushforward(inner: Callable[..., Any]) -> Callable[..., Any]:
        outer = jax.custom_jvp(lambda options, *inputs: inner(options, *inputs), nondiff_argnums=(0,))
        outer.defjvp(pushforward, symbolic_zeros=True)
        return outer

    reverse_only = jax.custom_vjp(function, nondiff_argnums=(0,))
    reverse_only.defvjp(forward, backward)
    operator = with_pushforward(function) if linear else xla.lasting(with_pushforward, reverse_only)
    return operator
