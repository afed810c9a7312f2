"""One use of a primitive, whether it is being bound or stands in a jaxpr."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from .._core.stand_in import Question


class Call(NamedTuple):
    primitive: Any
    operands: Sequence[Any]  # arrays, or a jaxpr's variables
    params: dict[str, Any]

    @classmethod
    def of(cls, equation: Any) -> "Call":
        return cls(equation.primitive, equation.invars, equation.params)

    def types(self) -> list[Any]:
        """The operands', then the one result's."""
        types = [
            operand.aval if hasattr(operand, "aval") else jax.typeof(operand) for operand in self.operands
        ]
        return [*types, self.primitive.abstract_eval(*types, **self.params)[0]]

    def question(self) -> Question:
        return Question(self.primitive, tuple(self.types()[:-1]), tuple(self.params.items()))
