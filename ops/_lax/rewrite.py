"""Rewrites a jaxpr so that its lax convolutions and pools run on the tuned kernels."""

import weakref
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr

from .._methods.choice import Choice
from . import bridge, pooling

# The primitives whose bodies are ordinary JAX. Of the custom rules, only the function is rewritten.
_ENTERED = {
    *("jit", "scan", "cond", "while", "shard_map", "custom_jvp_call", "custom_vjp_call"),
    *("remat2", "call_hi_primitive", "eval_jaxpr"),
}
# An inner jit is compiled again for each new jaxpr object, so each is rewritten once. None means unchanged.
_rewritten: weakref.WeakKeyDictionary[Any, dict[Choice, Any]] = weakref.WeakKeyDictionary()


def rewrite(value: Any, choice: Choice) -> Any:
    """Rewrites any jaxprs in an equation's parameter. Returns the same object if nothing changes."""
    if type(value) in (tuple, list):
        items = [rewrite(item, choice) for item in value]
        return value if _same(items, value) else type(value)(items)
    if type(value).__name__ == "RematTraced":  # under jax_remat3, this object holds a checkpoint's body
        body = rewrite(value.params["jaxpr"], choice)
        return value if body is value.params["jaxpr"] else type(value)(**value.params | {"jaxpr": body})
    if not isinstance(value, (Jaxpr, ClosedJaxpr)):
        return value
    if choice not in (versions := _rewritten.setdefault(value, {})):
        if isinstance(value, Jaxpr):
            equations = [_rewrite_equation(equation, choice) for equation in value.eqns]
            versions[choice] = None if _same(equations, value.eqns) else value.replace(eqns=equations)
        else:
            jaxpr = rewrite(value.jaxpr, choice)
            versions[choice] = None if jaxpr is value.jaxpr else value.replace(jaxpr=jaxpr)
    return versions[choice] or value


def _rewrite_equation(equation: Any, choice: Choice) -> Any:
    if plan := bridge.plan_for(equation, choice) or pooling.plan_for(equation, choice):
        run: Any = pooling.run if isinstance(plan, pooling.Plan) else bridge.run
        with equation.ctx.manager:
            traced = jax.make_jaxpr(lambda *operands: run(plan, *operands))
            with jax.disable_jit(False):  # so that the replacement is a single equation
                (call,) = traced(*(operand.aval for operand in equation.invars)).eqns
        return equation.replace(primitive=call.primitive, params=call.params)
    if equation.primitive.name not in _ENTERED:
        return equation
    params: dict[str, Any] = {}

    def rewrite_params() -> None:
        params.update({name: rewrite(value, choice) for name, value in equation.params.items()})

    if equation.params.get("check_vma"):  # only inside a shard_map does tracing keep track of varying axes
        with equation.ctx.manager:
            jax.eval_shape(
                jax.shard_map(rewrite_params, mesh=equation.params["mesh"], in_specs=(), out_specs=None)
            )
    else:
        rewrite_params()
    return equation if _same(params.values(), equation.params.values()) else equation.replace(params=params)


def _same(first: Any, second: Any) -> bool:
    return all(a is b for a, b in zip(first, second))
