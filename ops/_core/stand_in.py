"""Lets a `jax.checkpoint` policy take one of our results for that of the `lax` primitive which it replaces.

A policy knows primitives by name, and cannot look inside a custom derivative. So the result passes through a
mark, which asks the policy about that other primitive.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array
from jax.ad_checkpoint import Offloadable, Recompute, checkpoint_name
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, partial_eval


class Question(NamedTuple):
    """What a policy is told of a call."""

    primitive: Primitive
    types: tuple[Any, ...]
    params: tuple[tuple[str, Any], ...]

    def __repr__(self) -> str:
        """A printed jaxpr should not seem to hold the primitive that was replaced."""
        return "Question(...)"


def standing_in(result: Array, call: Hashable, ask: Callable[[Any], Question] = Question._make) -> Array:
    """`result`, which a policy keeps if it says yes to `ask(call)`. Only a checkpoint calls that."""
    return _mark.bind(result, call=call, ask=ask)


def _split(policy: Callable[..., Any], unknown: Sequence[bool], at_hand: Sequence[bool], mark: Any) -> Any:
    """The equation of each pass, whether the result is unknown, whether it is at hand, and what to save."""
    saved = [] if at_hand[0] else list(mark.invars)
    if unknown[0]:
        return None, mark, [True], [True], saved
    primitive, types, params = mark.params["ask"](mark.params["call"])
    answer = policy(primitive, *types, **dict(params))
    if isinstance(answer, Offloadable):
        return _offloaded(answer, at_hand, mark)
    if answer in (False, Recompute):
        return mark, mark, [False], [True], saved
    return mark, None, [False], [False], []


def _offloaded(answer: Offloadable, at_hand: Sequence[bool], mark: Any) -> Any:
    """JAX writes the copies to the host and back only for a primitive that has no rule, such as a name."""
    named = jax.jit(lambda result: checkpoint_name(result, "offloaded"))
    with mark.ctx.manager:
        (call,) = jax.make_jaxpr(named)(mark.invars[0].aval).eqns
    split = partial_eval.partial_eval_jaxpr_custom_rules[call.primitive]
    return split(
        lambda *_, **__: answer, [False], at_hand, mark.replace(primitive=call.primitive, params=call.params)
    )


_mark = Primitive("handgrad_stand_in")
_mark.def_impl(lambda result, **_: result)
_mark.def_abstract_eval(lambda result, **_: result)
mlir.register_lowering(_mark, lambda _, result, **__: [result])
batching.fancy_primitive_batchers[_mark] = lambda _, arrays, axes, **params: (
    _mark.bind(*arrays, **params),
    *axes,
)
ad.defjvp(_mark, lambda tangent, *_, **__: tangent)
ad.primitive_transposes[_mark] = lambda cotangent, *_, **__: [cotangent]
partial_eval.partial_eval_jaxpr_custom_rules[_mark] = _split
