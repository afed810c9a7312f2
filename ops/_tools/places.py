"""Finds the line of the user's code that an equation comes from."""

import os
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

_OURS = f"{Path(__file__).parents[1]}{os.sep}"
_MACHINERY = _OURS, f"{Path(jax.__file__).parent}{os.sep}"
_INSTALLED = tuple(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib"))


def place_of(nested: Sequence[Any]) -> str:
    """Such as "model.py:12", for the last of these equations, each of which lies inside the one before."""
    # An operator's own `jit` is traced once for all its callers, so its inside remembers only the first.
    equation = next((each for each in nested if _is_an_operator(each)), nested[-1])
    traceback = equation.source_info.traceback
    frames = [f for f in (traceback.frames if traceback else ()) if not f.file_name.startswith(_MACHINERY)]
    own = [frame for frame in frames if not frame.file_name.startswith(_INSTALLED)]
    return next((f"{Path(frame.file_name).name}:{frame.line_num}" for frame in own or frames), "")


def _is_an_operator(equation: Any) -> bool:
    if equation.primitive.name != "jit":
        return False
    return (equation.params["jaxpr"].jaxpr.debug_info.func_filename or "").startswith(_OURS)
