"""A strided input gradient as one of stride 1 with the phases as channels, so no zeros lie between cells.

Unless the stride divides the kernel, that is padded with zeros, which carry a NaN by up to a stride.
"""

from jax import Array, lax

from ..._methods.family import Rewrite
from ..geometry import Map, Solver
from ..layer import Layer
from ..phases import coarse, interleave, join, split_taps

# A row of at most this many channels does not fill a CPU's vector, so adding it to an image is slow.
VECTOR_CHANNELS = 8


def _compute(layer: Layer, dy: Array, w: Array, simpler: Solver) -> Array:
    geometry, rank, blocks = layer.geometry, layer.geometry.rank, coarse(layer.geometry)
    w = split_taps(w, geometry).reshape(*blocks.kernel_size, -1, w.shape[-1])
    dx = simpler(layer.problem._replace(geometry=blocks, kernel_axes=None), dy, w)
    dx = dx.reshape(layer.batch, *blocks.input_size, layer.groups, *geometry.stride, -1)
    pairs = interleave(range(1, rank + 1), range(rank + 2, 2 * rank + 2))
    return join(lax.collapse(dx.transpose(0, *pairs, rank + 1, -1), 2 * rank + 1), geometry)


def _is_right(layer: Layer) -> bool:
    geometry = layer.geometry
    if (
        not layer.is_known
        or layer.map is not Map.INPUT_GRAD
        or not geometry.is_strided
        or geometry.is_dilated
    ):
        return False
    adds_taps = any(k % s for k, s in zip(geometry.kernel_size, geometry.stride))
    # The one documented case in which a NaN may spread.
    may_spread = layer.can_loop and layer.groups == 1 and layer.inputs <= VECTOR_CHANNELS
    return not adds_taps or (may_spread and not layer.problem.causal)


METHOD = Rewrite("phases", _compute, _is_right)
