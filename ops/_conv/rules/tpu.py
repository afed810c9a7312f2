"""The TPU's rules. Its compiler does well by `lax`'s forms, but for narrow groups."""

from ..._methods.family import Rule
from ..rewrites import diagonal

RULES: list[Rule] = [
    (diagonal.METHOD, lambda layer: layer.inputs > 1),  # depthwise layers run on the vector unit
]
