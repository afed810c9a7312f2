"""PyTorch as a rival, where it is installed and can use JAX's device."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from benchmarks.timing import Timed

try:
    import torch
except ImportError:
    torch = None

DEVICE = {"cpu": "cpu", "gpu": "cuda"}.get(jax.default_backend())
AVAILABLE = torch is not None and (DEVICE == "cpu" or (DEVICE == "cuda" and torch.cuda.is_available()))
if AVAILABLE:
    torch.backends.cudnn.benchmark = True  # XLA tries cuDNN's algorithms too


def tensor(array: Any, channels_last: bool = False, dtype: Any = None) -> Any:
    """A leaf tensor from a channels-first array, stored in either memory format."""
    result = torch.tensor(np.asarray(array).copy(), device=DEVICE, dtype=dtype)
    if channels_last and result.ndim in (4, 5):
        result = result.to(memory_format=torch.channels_last if result.ndim == 4 else torch.channels_last_3d)
    return result.requires_grad_()


def in_both_formats(build: Callable[[bool], Callable[[], Any]]) -> dict[str, Timed]:
    """Contenders for `race`, from a function of whether channels are stored last."""

    def timed(function: Callable[[], Any], calls: int = 1) -> Any:
        for _ in range(calls):
            results = function()
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        return results

    return {f"torch {last}": functools.partial(timed, build(last)) for last in (False, True) if AVAILABLE}


def best(times: Mapping[str, float]) -> float:
    return min((time for name, time in times.items() if name.startswith("torch")), default=math.nan)
