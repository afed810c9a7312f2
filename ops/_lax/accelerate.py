"""Runs a function with its lax convolutions and pools replaced, and all else as it would have been.

The function is traced on its real arguments, so what it changes in them is changed. It leaves tracers
behind, in its result and wherever it stored an array. Those are the outputs of the jaxpr, and their
values take their places.
"""

import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from .._methods.context import current_choice
from . import objects
from .nnx import Loan
from .rewrite import rewrite

Params = ParamSpec("Params")
Result = TypeVar("Result")


def accelerate(fn: Callable[Params, Result]) -> Callable[Params, Result]:
    """Returns `fn` with its `lax` convolutions run as `conv_general_dilated` runs them, and its pools too.

    Each call traces `fn`, so put `jax.jit` around the result. Arguments are passed as they are, and what
    `fn` changes in them, or in a model, stays changed. If `fn` cannot be traced, it runs unchanged with a
    warning.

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
        call = [fn, args, kwargs]
        before = objects.Snapshot(call)
        try:
            return _run_rewritten(call)
        except BaseException as error:
            before.restore()
            if not isinstance(error, _Untraceable):
                raise
            cause = str(error)
        result = fn(*args, **kwargs)  # an error of fn's own is raised again here
        warnings.warn(
            f"accelerate could not trace its function, which ran unchanged ({cause}). The attempt's changes "
            "to objects were undone, but its other effects, such as drawing from an iterator, may repeat.",
            stacklevel=2,
        )
        return result

    return accelerated


class _Untraceable(Exception):
    pass


def _run_rewritten(call: list[Any]) -> Any:
    """`call` is `[fn, args, kwargs]`. The result joins it, so that one walk finds all that `fn` made."""
    loan, left_behind = Loan(call), list[Any]()
    outer_tracers = _tracers(call)
    passed = objects.reachable(call[1:], through_code=False)
    buffers = [(x, x.copy()) for x in passed if type(x) is np.ndarray and x.flags.writeable]

    def under_accelerate() -> list[Any]:
        loan.lend()
        fn, args, kwargs = call
        call.append(fn(*args, **kwargs))
        if isinstance(call[-1], Iterator):
            raise ValueError("it returns an iterator")
        # The jaxpr reads a NumPy array when it runs, not when the function did.
        if any(x.tobytes() != old.tobytes() for x, old in buffers):
            raise ValueError("it writes to a NumPy argument")
        left_behind.extend(x for key, x in _tracers([call, loan.copies]).items() if key not in outer_tracers)
        return left_behind

    with loan.open():
        try:
            jaxpr = jax.make_jaxpr(under_accelerate)()
        except Exception as error:
            for x, old in buffers:
                np.copyto(x, old)
            raise _Untraceable(f"{type(error).__name__}: {error}".splitlines()[0]) from error
        jaxpr = rewrite(jaxpr, current_choice())
        outputs = jax.core.eval_jaxpr(jaxpr.jaxpr, jaxpr.consts)  # jaxpr_as_fun would turn off debug_nans
        values = map(jnp.asarray, outputs)  # a constant may come out as NumPy's
        objects.replace([call, loan.copies], dict(zip(map(id, left_behind), values)))
        loan.take_back()
    return call[-1]


def _tracers(root: Any) -> dict[int, Any]:
    return {id(node): node for node in objects.reachable(root) if isinstance(node, jax.core.Tracer)}
