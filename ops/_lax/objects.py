"""Walks the Python objects that a function can change, to swap things in them or to undo its changes.

Pytrees will not do: flattening forgets which objects are shared, and does not see into most of them.
"""

import collections
import functools
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

_LIBRARIES = {*sys.stdlib_module_names, "jax", "jaxlib", "numpy", "flax", "handgrad"}
# Their objects are not a model's state: locks, queues, caches and the like.
_CLOSED_PACKAGES = _LIBRARIES - {"types", "argparse", "collections", "flax", "handgrad"}
_SCALARS = {str, bytes, bool, int, float, complex, types.NoneType}
_ATOMS = (types.ModuleType, np.ndarray, np.generic, jax.Array)


def reachable(
    root: Any, *, stop_at: type | tuple[type, ...] = (), through_code: bool = True
) -> Iterator[Any]:
    """Each object once, but for plain data. It gives those of `stop_at`, but not their contents.

    `through_code` also follows closures, and the classes and globals of the user's own modules.
    """
    seen, pending = {}, [root]
    while pending:
        if _is_plain(node := pending.pop()) or id(node) in seen:
            continue
        seen[id(node)] = node  # kept alive, so that no other object takes its id
        yield node
        if isinstance(node, (_ATOMS, stop_at)):
            continue
        if isinstance(node, types.FunctionType):
            pending += _captured(node) if through_code else ()
        elif isinstance(node, type):
            pending += [*node.__bases__, *vars(node).values()] if through_code and _is_users(node) else ()
        else:
            pending.append(type(node))
            pending += _immutable_parts(node)[0]
            pending += [child for slots in _slots(node) for child in slots.read().values()]


def replace(root: Any, new: Mapping[int, Any], *, stop_at: type | tuple[type, ...] = ()) -> None:
    """Puts `new[id(x)]` wherever `x` is held, in place. Tuples and the like around it are made anew."""

    def replaced(node: Any) -> Any:
        if id(node) in new or _is_plain(node):
            return new.get(id(node), node)
        parts, rebuild = _immutable_parts(node)
        fresh = list(map(replaced, parts))
        return node if _same(fresh, parts) else rebuild(fresh)

    for slots in _all_slots(root, stop_at) if new else ():
        _assign(slots, {key: replaced(child) for key, child in slots.read().items()})


class Snapshot:
    """What each mutable object under `root` holds now."""

    def __init__(self, root: Any, *, through_code: bool = True) -> None:
        self._contents = [(slots, slots.read()) for slots in _all_slots(root, (), through_code)]

    def has_changed(self) -> bool:
        return any(_differ(slots.read(), before) for slots, before in self._contents)

    def restore(self) -> None:
        for slots, before in self._contents:
            _assign(slots, before)


class _Slots(NamedTuple):
    """The places in which one object holds others."""

    read: Callable[[], dict[Any, Any]]
    write: Callable[[dict[Any, Any]], None]


class _Globals(NamedTuple):
    """The part of a module that one function names."""

    namespace: dict[str, Any]
    names: frozenset[str]


def _all_slots(root: Any, stop_at: type | tuple[type, ...], through_code: bool = True) -> list[_Slots]:
    nodes = reachable(root, stop_at=stop_at, through_code=through_code)
    return [slots for node in nodes if not isinstance(node, (_ATOMS, stop_at)) for slots in _slots(node)]


def _slots(node: Any) -> Iterator[_Slots]:
    if isinstance(node, _Globals):
        yield _named(node.names, node.namespace.__getitem__, node.namespace.__setitem__, node.namespace.pop)
        return
    if isinstance(node, type):
        if _is_users(node):
            put, drop = functools.partial(setattr, node), functools.partial(delattr, node)
            yield _named(vars(node), vars(node).__getitem__, put, drop)
        return
    if isinstance(node, (dict, list, collections.deque, set)):
        yield _Slots(functools.partial(_items, node), functools.partial(_set_items, node))
    if isinstance(node, types.CellType):
        yield _attributes(node, ["cell_contents"])
    elif not _is_closed(type(node)) or isinstance(node, types.SimpleNamespace):
        if isinstance(attributes := getattr(node, "__dict__", None), dict):
            yield from _slots(attributes)
        if members := _members(type(node)):
            yield _attributes(node, members)


def _attributes(node: Any, names: Any) -> _Slots:
    """Past any `__setattr__`, which may refuse, as a frozen class's does."""
    ways = (object.__getattribute__, object.__setattr__, object.__delattr__)
    return _named(names, *(functools.partial(way, node) for way in ways))


def _named(names: Any, get: Callable[..., Any], put: Callable[..., Any], drop: Callable[..., Any]) -> _Slots:
    def read() -> dict[str, Any]:
        contents = {}
        for name in names:
            try:
                contents[name] = get(name)
            except (AttributeError, KeyError, ValueError):  # an empty slot, global or cell
                continue
        return contents

    def write(contents: dict[str, Any]) -> None:
        now = read()
        for name in now.keys() - contents.keys():
            drop(name)
        for name, value in contents.items():
            if name not in now or now[name] is not value:
                put(name, value)

    return _Slots(read, write)


def _items(container: Any) -> dict[Any, Any]:
    return dict(container.items() if isinstance(container, dict) else enumerate(container))


def _set_items(container: Any, contents: dict[Any, Any]) -> None:
    now = _items(container)
    if list(now) == list(contents) and not isinstance(container, set):
        for key in (key for key in now if now[key] is not contents[key]):
            container[key] = contents[key]
    else:
        container.clear()
        add = container.update if isinstance(container, (dict, set)) else container.extend
        add(contents if isinstance(container, dict) else contents.values())


def _immutable_parts(node: Any) -> tuple[list[Any], Callable[[list[Any]], Any]]:
    """The objects that `node` holds for good, and how to make one that holds others."""
    if isinstance(node, tuple) and not isinstance(node, _Globals):
        return list(node), lambda parts: tuple.__new__(type(node), parts)
    if isinstance(node, types.MethodType):
        return [node.__func__, node.__self__], lambda parts: types.MethodType(*parts)
    if type(node) is functools.partial:
        return [node.func, node.args, node.keywords], lambda p: functools.partial(p[0], *p[1], **p[2])
    if jax.tree_util.is_tree_node(type(node)) and not any(_slots(node)):  # such as what vjp returns
        parts, structure = jax.tree.flatten(node, is_leaf=lambda part: part is not node)
        return parts, functools.partial(jax.tree.unflatten, structure)
    return [], lambda _: node


def _captured(function: types.FunctionType) -> list[Any]:
    captured: list[Any] = [*(function.__closure__ or ()), function.__defaults__, function.__kwdefaults__]
    if _is_users_module(function.__globals__):
        captured.append(_Globals(function.__globals__, _names(function.__code__)))
    return captured


def _names(code: types.CodeType) -> frozenset[str]:
    inner = (_names(constant) for constant in code.co_consts if isinstance(constant, types.CodeType))
    return frozenset(code.co_names).union(*inner)


def _members(kind: type) -> list[str]:
    """The names of its `__slots__`, and of those that it inherits."""
    bases = (vars(base) for base in kind.__mro__ if "__slots__" in vars(base))
    return [name for base in bases for name, x in base.items() if isinstance(x, types.MemberDescriptorType)]


def _is_plain(node: Any) -> bool:
    return type(node) in _SCALARS or (type(node) is tuple and _SCALARS.issuperset(map(type, node)))


def _is_users(kind: type) -> bool:
    return kind.__module__ not in sys.modules or _is_users_module(vars(sys.modules[kind.__module__]))


def _is_users_module(namespace: dict[str, Any]) -> bool:
    """An installed library's globals and classes hold its own machinery, which is best left alone."""
    package = namespace.get("__name__", "").partition(".")[0]
    return package not in _LIBRARIES and "-packages" not in (namespace.get("__file__") or "")


def _is_closed(kind: type) -> bool:
    return kind.__module__.partition(".")[0] in _CLOSED_PACKAGES


def _assign(slots: _Slots, contents: dict[Any, Any]) -> None:
    if _differ(slots.read(), contents):
        slots.write(contents)


def _differ(first: dict[Any, Any], second: dict[Any, Any]) -> bool:
    return list(first) != list(second) or not _same(first.values(), second.values())


def _same(first: Any, second: Any) -> bool:
    return all(a is b for a, b in zip(first, second))
