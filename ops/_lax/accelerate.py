"""Rewrites a traced function so that its lax convolutions run on the tuned kernels."""

import functools
import warnings
import weakref
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, jaxpr_as_fun

from . import bridge

Params = ParamSpec("Params")
Result = TypeVar("Result")

# The primitives whose bodies are ordinary JAX. Of the custom rules, only the function is rewritten.
_ENTERED = {"jit", "scan", "cond", "while", "remat2", "shard_map", "custom_jvp_call", "custom_vjp_call"}
# An inner jit is compiled again for each new jaxpr object, so each is rewritten once. None means unchanged.
_rewritten: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def accelerate(fn: Callable[Params, Result]) -> Callable[Params, Result]:
    """Returns `fn` with its `lax` convolutions run as `conv_general_dilated` runs them.

    Each call traces `fn`, so put `jax.jit` around the result. Array arguments, of any shape and in any
    pytree, are traced; other leaves are passed as they are. If `fn` cannot be traced, it runs unchanged
    with a warning.

    Example:
        >>> def upsample(x, kernel):
        ...     return jax.lax.conv_transpose(x, kernel, (2, 2), "SAME")
        >>> jax.jit(ops.accelerate(upsample))(jnp.ones((1, 8, 8, 4)), jnp.ones((4, 4, 4, 3))).shape
        (1, 16, 16, 3)
    """
    if not callable(fn):
        raise TypeError(f"fn must be callable, got {type(fn).__name__}: pass a function, such as model.apply")

    @functools.wraps(fn, updated=())
    def accelerated(*args: Params.args, **kwargs: Params.kwargs) -> Result:
        call = (fn, args, kwargs)  # fn may be a pytree too: an Equinox or NNX model
        arrays, rebuild_call = _split_arrays(call)
        rebuild_results = []

        def flat(*arrays: Any) -> list[Any]:
            copy = fn, args, kwargs = rebuild_call(arrays)
            variables = [(variable, variable.get_raw_value()) for variable in _variables(copy)]
            result = fn(*args, **kwargs)
            changes = {
                i: v.get_raw_value() for i, (v, old) in enumerate(variables) if v.get_raw_value() is not old
            }
            outputs, rebuild = _split_arrays((result, changes))
            rebuild_results.append(rebuild)
            return outputs

        try:
            jaxpr = jax.make_jaxpr(flat)(*arrays)
        except Exception as error:
            failure = f"{type(error).__name__}: {error}".splitlines()[0]
        else:
            result, changes = rebuild_results[0](jaxpr_as_fun(_rewrite(jaxpr))(*arrays))
            for index, variable in enumerate(_variables(call)):
                if index in changes:
                    variable.set_raw_value(changes[index])
            return result
        result = fn(*args, **kwargs)  # an error of fn's own is raised again here
        warnings.warn(
            f"accelerate could not trace its function, which ran unchanged ({failure})", stacklevel=2
        )
        return result

    return accelerated


def _split_arrays(tree: Any) -> tuple[list[Any], Callable[[Any], Any]]:
    """A pytree's arrays, and a function that rebuilds it around other arrays."""
    leaves, structure = jax.tree.flatten(tree)
    count = len(leaves)
    others = {index: leaf for index, leaf in enumerate(leaves) if not _is_array(leaf)}

    def rebuild(arrays: Any) -> Any:
        arrays = iter(arrays)
        return jax.tree.unflatten(
            structure, (others[i] if i in others else next(arrays) for i in range(count))
        )

    return list(filter(_is_array, leaves)), rebuild


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) or (isinstance(leaf, np.ndarray) and leaf.dtype.kind not in "OSUMm")


def _variables(tree: Any) -> list[Any]:
    """Flax NNX's variables, which a model updates in place. Tracing updates only their copies."""

    def is_variable(node: Any) -> bool:
        return hasattr(type(node), "set_raw_value")

    return list(filter(is_variable, jax.tree.leaves(tree, is_leaf=is_variable)))


def _rewrite(value: Any) -> Any:
    """Rewrites any jaxprs in an equation's parameter. Returns the same object if nothing changes."""
    if type(value) in (tuple, list):
        items = [_rewrite(item) for item in value]
        return value if _same(items, value) else type(value)(items)
    if not isinstance(value, (Jaxpr, ClosedJaxpr)):
        return value
    if value not in _rewritten:
        if isinstance(value, Jaxpr):
            equations = [_rewrite_equation(equation) for equation in value.eqns]
            _rewritten[value] = None if _same(equations, value.eqns) else value.replace(eqns=equations)
        else:
            jaxpr = _rewrite(value.jaxpr)
            _rewritten[value] = None if jaxpr is value.jaxpr else value.replace(jaxpr=jaxpr)
    return _rewritten[value] or value


def _rewrite_equation(equation: Any) -> Any:
    if plan := bridge.plan_for(equation):
        with equation.ctx.manager:
            traced = jax.make_jaxpr(lambda *operands: bridge.run(plan, *operands))
            with jax.disable_jit(False):  # so that the replacement is a single equation
                (call,) = traced(*(operand.aval for operand in equation.invars)).eqns
        return equation.replace(primitive=call.primitive, params=call.params)
    if equation.primitive.name not in _ENTERED:
        return equation
    params: dict[str, Any] = {}

    def rewrite_params() -> None:
        params.update({name: _rewrite(value) for name, value in equation.params.items()})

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
