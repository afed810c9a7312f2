"""The two compilers. Each needs its own environment: `jax[cuda13]` or `jax[tpu]`."""

import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import topologies

from handgrad.ops._fast.hints import fuses_convolutions

from .counts import Counts, count, load_widths

CHIPS = {"h100": "H100", "tpu": "TPU v5e"}
# Each fusion's modelled time, and its PTX.
_GPU_REPORTS = {
    "xla_gpu_collect_cost_model_stats": True,
    "xla_dump_emitter_re": "ptx|llvm$",
    "xla_gpu_dump_llvmir": True,
}


def describe(chip: str) -> str:
    pipeline = f", with the {'newer' if fuses_convolutions() else 'older'} convolution pipeline"
    return CHIPS[chip] + pipeline * (chip == "h100")


@functools.cache
def mesh(chip: str, devices: int = 1) -> jax.sharding.Mesh:
    """Up to four devices, which can be compiled for but not run on, along the axis "devices"."""
    if chip == "tpu":
        topology = topologies.get_topology_desc("v5e:2x2", "tpu")
    else:
        target = Path(__file__).with_name("h100.txtpb").read_text()
        topology = topologies.get_topology_desc(platform="cuda", target_config=target, topology="1x1x4")
    return jax.sharding.Mesh(np.array(topology.devices[:devices]), ("devices",))


def counts_for(chip: str, function: Callable[..., Any], *arguments: Any) -> Counts:
    """`arguments` need only shapes and dtypes. Those without a sharding go on one device."""

    def placed(leaf: Any) -> Any:
        sharding = getattr(leaf, "sharding", None) or jax.NamedSharding(mesh(chip), jax.P())
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

    with tempfile.TemporaryDirectory() as folder:
        options = {**_GPU_REPORTS, "xla_dump_to": folder} if chip == "h100" else None
        program = jax.jit(function).lower(*jax.tree.map(placed, arguments)).compile(options)
        ptx = "".join(file.read_text() for file in Path(folder).glob("*.ptx"))
    return count(program.as_text(), program.memory_analysis().temp_size_in_bytes, load_widths(ptx))
