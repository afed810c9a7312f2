"""The CPU's rules."""

import math
import operator

from ... import convolution, moments, pooling
from ... import patches as unfolding
from ... import sampling as warping
from ..._core.cases import Layer, Pool
from ..._core.conv_problem import Map
from ..._core.methods import Rule, always
from .. import hints, interleaved, pools
from ..frame import framed
from . import (
    abreast,
    bands,
    blocks,
    depthwise,
    direct,
    lanes,
    mirror,
    norms,
    overlaps,
    pairs,
    patches,
    pointwise,
    sampling,
    scatter,
    tiling,
    winograd,
)

# A cell that more windows than this could choose is quicker to write to than to search from.
SEARCHED_WINDOWS = 4
# With this many inputs and few cells, reading the weights is the cost, and `patches` reads them once.
WIDE_INPUTS = 64
# Winograd's method pays if its multiplications are at most this share of a direct method's.
WINOGRAD_SHARE = 0.7
# A product per tap pays below this share of a direct method's multiplications, or half of it where copying
# the weights counts.
OVERLAPS_SHARE = 0.5
# Up to this many pairs of an input and an output to a group, copying x for each beats multiplying zeros.
# A stride leaves fewer products to repay the copies.
MAX_PAIRS = 8
# With more pairs than this, blocks multiply few enough zeros: with four times as many, where a stride or a
# single tap leaves few products to repay their copies.
MAX_LANE_PAIRS = 16
# With at most this many channels on both sides, XLA takes a slower convolution, which no width helps.
FEW_CHANNELS = 16
# Where XLA's convolution is weak, it uses one thread for a row of fewer multiplications and at most this many
# outputs. With a smaller patch than this, making the rows longer costs more than the threads save.
THREADED_ROW_PRODUCTS, ONE_THREAD_OUTPUTS, SMALL_PATCH = 5 << 20, 128, 64


def _mostly_meets_padding(layer: Layer) -> bool:
    if not overlaps.is_right_but_for_the_map(layer):
        return False
    return overlaps.relative_cost(layer.problem) < OVERLAPS_SHARE / (2 if _has_little_reuse(layer) else 1)


def _has_little_reuse(layer: Layer) -> bool:
    """Whether each input or each weight is used so seldom that nothing beats a plain product."""
    problem, cells = layer.problem, math.prod(layer.problem.output_size)
    weights_outweigh_patches = layer.batch * cells <= 2 * layer.outputs and layer.inputs >= WIDE_INPUTS
    kernel_fills_image = not problem.is_strided and 2 * cells < math.prod(problem.input_size)
    return problem.taps == 1 or weights_outweigh_patches or kernel_fills_image


def _saves_products(layer: Layer) -> bool:
    return winograd.blocking(layer.problem, layer.batch, layer.inputs, layer.outputs).cost < WINOGRAD_SHARE


def _has_few_pairs(layer: Layer) -> bool:
    repays = layer.problem.taps > 1 and layer.outputs * math.prod(layer.problem.stride) <= 2 * MAX_PAIRS
    return repays and layer.inputs * layer.outputs <= MAX_PAIRS


def _is_better_backwards(layer: Layer) -> bool:
    """A weight gradient gathers x at every tap, so x had better be the narrower operand."""
    return layer.map is Map.INPUT_GRAD or layer.inputs > layer.outputs


def _fills_lanes(layer: Layer) -> bool:
    most_pairs = MAX_LANE_PAIRS * (4 if layer.problem.is_strided or layer.problem.taps == 1 else 1)
    return 1 < layer.inputs * layer.outputs <= most_pairs and layer.groups >= lanes.LANES


def _outgrows_its_input(layer: Layer) -> bool:
    """XLA's convolution then takes ten times as long."""
    return any(map(operator.gt, layer.problem.kernel_size[-2:], layer.problem.input_size[-2:]))


def _is_quick_in_xla(layer: Layer) -> bool:
    return layer.problem.rank < 3 and not hints.CPU_CONVOLUTION_IS_WEAK


def _strides_slowly_in_xla(layer: Layer) -> bool:
    is_narrow = layer.inputs > 1 and max(layer.inputs, layer.outputs) <= FEW_CHANNELS
    return layer.problem.is_strided and (layer.inputs >= WIDE_INPUTS or is_narrow)


def _needs_a_wider_image(layer: Layer) -> bool:
    problem, outputs, patch = layer.problem, layer.outputs, layer.problem.taps * layer.inputs
    can_thread = layer.inputs > FEW_CHANNELS or (outputs > FEW_CHANNELS and patch >= SMALL_PATCH)
    narrow = (
        problem.output_size[-1] * patch * outputs < THREADED_ROW_PRODUCTS and outputs <= ONE_THREAD_OUTPUTS
    )
    unpadded = max(problem.low[-1], problem.high[-1]) <= 0 and problem.spans[-1] > problem.stride[-1]
    return problem.rank == 3 or (can_thread and narrow) or unpadded


def _has_many_choosers(pool: Pool) -> bool:
    return (
        pool.site.is_local
        and math.prod(runs.taps for runs in pool.stencil.runs().values()) > SEARCHED_WINDOWS
    )


def _if_it_can_loop(rule: Rule) -> Rule:
    """Any other layer, such as a sharded one, is left to `lax`."""
    method, pays = rule
    return method, lambda layer: layer.can_loop and pays(layer)


_CONVOLUTIONS: list[Rule] = [
    # What a rewrite was made for.
    (depthwise.METHOD, lambda layer: "pairs" in layer.within),
    # Special geometries.
    (pointwise.METHOD, always),
    (bands.METHOD, bands.suits),
    (blocks.METHOD, bands.suits),
    (overlaps.METHOD, _mostly_meets_padding),
    (mirror.METHOD, lambda layer: layer.map is Map.INPUT_GRAD and _mostly_meets_padding(layer)),
    (winograd.METHOD, lambda layer: _has_little_reuse(layer) and _saves_products(layer)),
    (patches.METHOD, _has_little_reuse),
    (pairs.METHOD, _has_few_pairs),
    (mirror.METHOD, _is_better_backwards),
    # Other grouped layers.
    (lanes.METHOD, _fills_lanes),
    (depthwise.METHOD, lambda layer: layer.groups > 1),
    (blocks.METHOD, always),
    # Other dense layers.
    (winograd.METHOD, _saves_products),
    (patches.METHOD, _outgrows_its_input),
    (direct.METHOD, _is_quick_in_xla),
    (patches.METHOD, _strides_slowly_in_xla),
    (abreast.METHOD, _needs_a_wider_image),
    (direct.METHOD, always),
    (patches.METHOD, always),
]
convolution.convolve.offer("cpu", framed([_if_it_can_loop(rule) for rule in _CONVOLUTIONS]))
moments.measure.offer("cpu", [(norms.PASSES, always)])
pooling.maxima.offer("cpu", [(pools.MAXIMA, always)])
pooling.winners.offer("cpu", [(pools.WINNERS, always)])
pooling.routed.offer("cpu", [(scatter.METHOD, _has_many_choosers), (pools.ROUTES, always)])
pooling.weighted_sums.offer("cpu", [(pools.SUMS, lambda pool: not pool.is_global)])
unfolding.patches_of.offer(
    "cpu",
    [
        (tiling.METHOD, always),
        (interleaved.METHOD, lambda pool: not pool.stencil.transposed),
        (pools.PATCHES, always),
    ],
)
warping.sample.offer(
    "cpu",
    [(each, lambda case: case.site.is_local) for each in (sampling.STRIPS, sampling.SLICES, sampling.TAPS)],
)
