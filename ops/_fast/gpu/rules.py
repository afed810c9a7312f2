"""The GPU's rules. None leads to a loop or a branch, which would wait for the host.

A rule leaves the plain form only where that moves fewer bytes and is modelled to take less time.
"""

import math
import operator

from ... import convolution, moments, patches, pooling
from ... import sampling as warping
from ..._core.cases import Layer, Pool
from ..._core.geometry import Map
from ..._core.methods import Rule, always, never
from ..._core.sums import sum_both
from .. import interleaved, phases, pools
from ..frame import framed
from . import cudnn, dilated, disjoint, norms, sampling, shifts, spaced, tall

# With more taps to a cell, a fused kernel's narrow loads take longer than filling in the zeros does.
FEW_TAPS = 4


def _fills_a_whole_input(layer: Layer) -> bool:
    """cuDNN would need one more transposed copy of the weight."""
    return layer.map is Map.INPUT_GRAD and layer.geometry.is_fully_connected


def _has_tiny_images(layer: Layer) -> bool:
    geometry, cells = layer.geometry, math.prod(layer.geometry.output_size)
    if layer.batch * cells <= geometry.taps:
        return False
    if layer.map is Map.INPUT_GRAD:
        return cells < geometry.taps
    # With even padding nothing is filled, and the transposes cost less than making gaps would.
    is_cheaper = geometry.low != geometry.high or geometry.kernel_size[0] <= geometry.stride[0]
    return is_cheaper and all(map(operator.le, geometry.output_size, geometry.kernel_size))


def _reaches_a_strided_gradient(layer: Layer) -> bool:
    """XLA never calls cuDNN's grouped input gradient, nor a gradient with both a stride and a dilation."""
    return not layer.geometry.is_dilated and (layer.groups == 1 or layer.map is Map.WEIGHT_GRAD)


def _has_few_taps_per_phase(layer: Layer) -> bool:
    return layer.map is Map.INPUT_GRAD and phases.coarse(layer.geometry).taps <= FEW_TAPS


def _spreads_without_overlap(pool: Pool) -> bool:
    is_disjoint = bool(pool.sliding) and all(axis.kernel <= axis.stride for axis in pool.sliding)
    return pool.stencil.transposed and is_disjoint and not pool.is_global


_CONVOLUTIONS: list[Rule] = [
    (cudnn.METHOD, lambda layer: bool({"dilated", "tall"} & set(layer.within))),
    (disjoint.METHOD, _fills_a_whole_input),
    (cudnn.METHOD, lambda layer: layer.map is Map.FORWARD or not layer.geometry.is_strided),
    (dilated.METHOD, dilated.takes_one_call),
    (tall.METHOD, _has_tiny_images),
    (cudnn.METHOD, _reaches_a_strided_gradient),
    (shifts.METHOD, _has_few_taps_per_phase),
    (spaced.METHOD, never),
]
convolution.convolve.offer("gpu", framed(_CONVOLUTIONS))
moments.measure.offer("gpu", [(norms.CHUNKS, always)])
sum_both.offer("gpu", [(norms.COMPLEX, always)])
pooling.maxima.offer("gpu", [(pools.MAXIMA, lambda pool: not pool.sliding)])
pooling.winners.offer("gpu", [(pools.WINNERS, always)])
pooling.routed.offer("gpu", [(pools.ROUTES, always)])
pooling.weighted_sums.offer(
    "gpu", [(pools.SUMS, _spreads_without_overlap), (pools.SUMS, pools.lax_has_no_sums)]
)
patches.patches_of.offer("gpu", [(interleaved.METHOD, always), (pools.PATCHES, always)])
warping.sample.offer("gpu", [(sampling.LISTS, lambda case: not case.is_warp)])
