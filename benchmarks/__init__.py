"""The benchmarks measure this checkout, installed or not."""

import os
import sys
from pathlib import Path

_ROOT = Path(__file__).parents[1]
sys.path[:0] = [str(_ROOT / ".dev"), str(_ROOT / "tests")]  # handgrad, and the float64 reference
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # leaves PyTorch its share of a GPU
if "cpu" not in (os.environ.get("JAX_PLATFORMS") or "cpu"):  # some results are checked against the host's
    os.environ["JAX_PLATFORMS"] += ",cpu"
