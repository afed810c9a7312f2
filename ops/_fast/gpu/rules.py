"""The GPU's rules. None leads to a loop or a branch, which would wait for the host.

A rule leaves the plain form only where that moves fewer bytes and is modelled to take less time.
"""

import math

from ... import convolution, moments, patches, pooling
from ... import sampling as warping
from ..._core.cases import Layer, Pool
from ..._core.conv_problem import Map
from ..._core.methods import Rule, always, never
from ..._core.sums import sum_both
from .. import hints, interleaved, phases, pools
from ..frame import framed
from . import cudnn, dilated, disjoint, norms, sampling, shifts, spaced

# With more taps to a cell, a fused kernel's narrow loads take longer than filling in the zeros does.
FEW_TAPS = 4


def _spreads_a_tiny_image(layer: Layer) -> bool:
    """For a single pixel, cuDNN needs one more copy of the weight. The older pipeline also stores zeros."""
    is_tiny = math.prod(layer.problem.output_size) < layer.problem.taps and not hints.fuses_convolutions()
    return layer.map is Map.INPUT_GRAD and (is_tiny or layer.problem.is_fully_connected)


def _needs_cudnns_form(layer: Layer) -> bool:
    """The newer pipeline does as well by a strided layer without help.

    The older one never calls cuDNN's grouped input gradient, nor a gradient with a stride and a dilation.
    """
    is_reachable = not layer.problem.is_dilated and (layer.groups == 1 or layer.map is Map.WEIGHT_GRAD)
    is_helped = not hints.fuses_convolutions() and (layer.map is Map.FORWARD or is_reachable)
    return is_helped or not layer.problem.is_strided or "dilated" in layer.within


def _has_few_taps_per_phase(layer: Layer) -> bool:
    return layer.map is Map.INPUT_GRAD and phases.coarse(layer.problem).taps <= FEW_TAPS


def _spreads_without_overlap(pool: Pool) -> bool:
    is_disjoint = bool(pool.sliding) and all(axis.kernel <= axis.stride for axis in pool.sliding)
    return pool.stencil.transposed and is_disjoint and not pool.is_global


_CONVOLUTIONS: list[Rule] = [
    (disjoint.METHOD, _spreads_a_tiny_image),
    (cudnn.METHOD, _needs_cudnns_form),
    (dilated.METHOD, dilated.pays),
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
