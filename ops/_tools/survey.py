"""Finds the problems in a function, by tracing it."""

import collections
import dataclasses
import itertools
import math
import numbers
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.extend.core import jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr

from .._core.cases import PRODUCTS_PER_CELL, Case
from .._core.checks import are_known
from .._core.methods import Dispatcher
from .._core.platform import Site
from .._core.words import by
from .call import Call
from .lax_convolutions import why_on_lax
from .places import place_of
from .table import Row

_RESULTS = jax.Array, np.ndarray, np.generic, numbers.Number, str


@dataclasses.dataclass(frozen=True)
class Found:
    dispatcher: Dispatcher
    case: Case[Any]
    count: int = 0
    where: tuple[str, ...] = ()
    share: float = 0

    def row(self) -> Row:
        dispatcher, case, chain = self.dispatcher, self.case, self.dispatcher.chain(self.case)
        note = "" if case.site.is_local else "the compiler splits these whole shapes among devices"
        candidates = tuple(dispatcher.candidates(case))
        names = case.operator, case.part, case.shapes, chain[0], chain, candidates
        return Row(*names, self.count, note, case.key, self.where, self.share)


@dataclasses.dataclass(frozen=True)
class Survey:
    problems: list[Found]
    on_lax: list[Row]
    devices: int


def of_arrays(fn: Callable[..., Any], args: Any, kwargs: Any) -> tuple[Callable[..., Any], list[Any]]:
    """A new `jit` of the call, and its arrays. Other arguments stay Python's, so they may be static.

    Inside another `jit`, `fn` donates nothing.
    """
    if not callable(fn):
        raise TypeError(
            f"fn must be callable, got {type(fn).__name__}: pass the function, then its arguments"
        )
    leaves, structure = jax.tree.flatten((args, kwargs))
    places = [
        i for i, leaf in enumerate(leaves) if isinstance(leaf, (jax.Array, np.ndarray, jax.ShapeDtypeStruct))
    ]

    def call(*arrays: Any) -> list[Any]:
        given = dict(enumerate(leaves)) | dict(zip(places, arrays))
        args, kwargs = jax.tree.unflatten(structure, given.values())
        results = jax.tree.leaves(fn(*args, **kwargs))
        for leaf in results:
            if not (isinstance(leaf, _RESULTS) or callable(leaf)):
                raise TypeError(
                    f"fn returns a {type(leaf).__name__}, which JAX cannot look into: return its arrays"
                )
        # What it changes in its arguments, as an NNX step does, is a result too.
        changed = [
            leaf for leaf in jax.tree.leaves((args, kwargs)) if not any(leaf is array for array in arrays)
        ]
        return [leaf for leaf in results + changed if isinstance(leaf, jax.Array)]

    return jax.jit(call), [leaves[i] for i in places]


def survey(function: Any, arrays: list[Any], platform: str) -> Survey:
    closed = function.trace(*arrays).lojax.jaxpr
    jaxpr, is_used = dce_jaxpr(closed.jaxpr, True)
    # `jit` drops the arguments that are not used.
    arrays = list(itertools.compress(reversed(arrays), reversed(is_used)))
    uses = list(_uses(jaxpr, _Use((), 1, None)))
    placed = [getattr(array, "sharding", None) for array in (*arrays, *closed.consts) if _is_placed(array)]
    named = [leaf for use in uses for leaf in jax.tree.leaves(use.nested[-1].params)]
    devices = max(map(_devices, [jax.sharding.get_abstract_mesh(), *placed, *named]))

    found: dict[Any, Any] = {}  # a `Found`, or the row of a convolution that is left on lax
    work: dict[Any, float] = collections.defaultdict(float)
    key: Any
    each: Any
    for nested, count, sharers in uses:
        equation = nested[-1]
        operands = [var.aval for var in equation.invars]
        if (dispatcher := Dispatcher.all.get(equation.primitive)) and all(a.size != 0 for a in operands):
            case = dispatcher.case(Site(platform, sharers or devices), equation.params["options"], operands)
            key, each = (case.key, case.choice), Found(dispatcher, case)
        elif equation.primitive is lax.conv_general_dilated_p:
            key = each = _on_lax(equation)
        else:
            continue
        each = found.get(key, each)
        where = tuple(dict.fromkeys([*each.where, place_of(nested)]))
        found[key] = dataclasses.replace(each, count=each.count + count, where=where)
        if are_known(*(n for operand in operands for n in operand.shape)):
            cost = each.case.work if isinstance(each, Found) else _work_on_lax(equation)
            # In a `shard_map`, every device does this work.
            work[key] += count * cost * devices / (sharers or devices)
    total = sum(work.values()) or 1
    shared = [dataclasses.replace(each, share=work[key] / total) for key, each in found.items()]
    problems = [each for each in shared if isinstance(each, Found)]
    return Survey(problems, [each for each in shared if isinstance(each, Row)], devices)


def _on_lax(equation: Any) -> Row:
    x, w = (var.aval for var in equation.invars)
    shapes, note = f"{x.dtype} {by(*x.shape)} with {by(*w.shape)}", why_on_lax(Call.of(equation))
    return Row("lax.conv_general_dilated", "", shapes, "lax", ("lax",), (), 0, note)


def _work_on_lax(equation: Any) -> float:
    """As a `Layer` would count it."""
    x, w, y = (var.aval for var in (*equation.invars, *equation.outvars))
    products = y.size * w.size / max(y.shape[equation.params["dimension_numbers"].out_spec[1]], 1)
    return x.size + w.size + y.size + products / PRODUCTS_PER_CELL


class _Use(NamedTuple):
    nested: tuple[Any, ...]  # an equation, after those that it lies inside
    times: int
    sharers: int | None  # in a `shard_map`, among how many devices the compiler splits it


def _uses(jaxpr: Any, outer: _Use) -> Iterator[_Use]:
    for equation in jaxpr.eqns:
        yield (use := outer._replace(nested=(*outer.nested, equation)))
        params = equation.params
        if equation.primitive.name == "shard_map":
            mesh = params["mesh"]
            manual = {*mesh.manual_axes, *params.get("newly_manual_axes", params.get("manual_axes", ()))}
            use = use._replace(sharers=math.prod(n for name, n in mesh.shape.items() if name not in manual))
        if equation.primitive is lax.scan_p:
            use = use._replace(times=use.times * params["length"])
        for body in jaxprs_in_params(params):
            yield from _uses(body, use)


def _is_placed(array: Any) -> bool:
    return not isinstance(array, jax.core.Tracer)


def _devices(value: Any) -> int:
    if isinstance(value, jax.sharding.Sharding):
        return value.num_devices
    return max(value.size, 1) if isinstance(value, (jax.sharding.Mesh, jax.sharding.AbstractMesh)) else 1
