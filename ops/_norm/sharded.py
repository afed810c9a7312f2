"""Runs a norm on the mesh that x's type names."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import PartitionSpec

from .._core.peers import Peers
from .._core.sharding import auto_sharded, on_each_device, spec_of


def on_mesh(compute: Callable[..., Any], options: Any, arguments: Any, out_specs: Any) -> Any:
    """`compute(options, arguments)`. Devices that split an image become peers, and exchange only moments.

    Left to the compiler, they would also exchange cells wherever a method slices or reshapes the image.
    """
    x, mask, spec = arguments.x, arguments.mask, spec_of(arguments.x)
    splits_channels = any(spec[axis] for axis in range(1, x.ndim) if axis not in options.axes)
    if options.peers or splits_channels or not any(spec[axis] for axis in options.axes if axis):
        return auto_sharded(functools.partial(compute, options), out_specs, arguments)

    def on_part(arguments: Any) -> Any:
        peers = Peers.parse(jax.tree.leaves([spec[axis] for axis in options.axes]), None)
        return compute(options._replace(peers=peers), arguments)

    specs = jax.tree.map(lambda _: PartitionSpec(), arguments)._replace(x=PartitionSpec(*spec))
    if mask is not None:
        specs = specs._replace(mask=PartitionSpec(*(s if n != 1 else None for s, n in zip(spec, mask.shape))))
    return on_each_device(on_part, [specs], out_specs, arguments)
