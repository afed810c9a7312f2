"""Lends a call's Flax NNX objects to a trace, as NNX's own transforms do.

NNX lets an object change only in the trace that made it. So the function gets copies, which share what
the originals share, and NNX carries their changes back.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from . import objects


class Loan:
    """For a call without NNX objects, it only brings out those that the function makes."""

    def __init__(self, call: list[Any]) -> None:
        self._call, self._nnx = call, sys.modules.get("flax.nnx")
        self._kinds = (self._nnx.Pytree, self._nnx.Variable) if self._nnx else ()
        self.copies: list[Any] = []

    @contextmanager
    def open(self) -> Iterator[None]:
        if not self._nnx:
            yield
            return
        passed = {id(node) for node in self._within(self._call, through_code=False)}
        self._found = self._within(self._call)
        # A model that the function closes over stays in its place, unless it shares a part with an argument.
        self._lent = [
            root
            for root in self._outermost(self._call)
            if any(id(x) in passed for x in self._within(root, through_code=False))
        ]
        with self._nnx.update_context(self):
            with self._nnx.split_context(self) as context:
                self._packed = context.split(self._lent)
            yield

    def lend(self) -> None:
        """Inside the trace."""
        if self._nnx:
            with self._nnx.merge_context(self, True) as context:
                self.copies = context.merge(*self._packed)
            self._snapshots = [objects.Snapshot(copy, through_code=False) for copy in self.copies]
            self._swap(self._lent, self.copies)

    def take_back(self) -> None:
        """After the trace, once no tracer is left in the copies."""
        if not self._nnx:
            return
        # An unchanged model is not written to: it may belong to an outer trace, which NNX would refuse.
        changed = [copy for copy, snapshot in zip(self.copies, self._snapshots) if snapshot.has_changed()]
        known = set(map(id, [*self._found, *self.copies]))
        new = [root for root in self._outermost(self._call) if id(root) not in known]
        with self._nnx.split_context(self) as context:
            packed = context.split([*changed, *new])
        with self._nnx.merge_context(self, False) as context:
            updated = context.merge(*packed)
        self._swap([*self.copies, *new], [*self._lent, *updated[len(changed) :]])

    def _swap(self, old: list[Any], new: list[Any]) -> None:
        objects.replace(self._call, dict(zip(map(id, old), new)), stop_at=self._kinds)

    def _outermost(self, root: Any) -> list[Any]:
        return self._within(root, stop_at=self._kinds)

    def _within(self, root: Any, **how: Any) -> list[Any]:
        return [node for node in objects.reachable(root, **how) if isinstance(node, self._kinds)]
