"""Convolving an image that is split among devices: each part is a smaller problem with a halo."""

import dataclasses
from collections.abc import Sequence

from .._core.checks import Ints
from .._core.halo import Cut
from .._core.window import Pairs
from .geometry import Map, Problem
from .options import ConvWindow


def part_of(
    problem: Problem, window: ConvWindow, size: Ints, cuts: Sequence[Cut]
) -> tuple[Problem, ConvWindow, Ints, Pairs]:
    """A part's problem, window and unpadded size, from the whole's, and the halo that x needs at each cut."""
    pairs, sizes, outputs, halos = (
        list(window.pairs(size)),
        list(size),
        list(problem.geometry.output_size),
        [],
    )
    for cut in cuts:
        stride, span, (low, _) = window.stride[cut.axis], window.spans[cut.axis], pairs[cut.axis]
        cells, results = cut.part_sizes(size[cut.axis], outputs[cut.axis], stride)
        if problem.map is Map.FORWARD:  # the cells that this part's windows read
            before, after = low, max(span - stride - low, 0)
            cells, low = cells + before + after, 0
        elif window.pad_mode:
            raise ValueError("conv_transpose with split_over needs padding_mode='zeros'")
        else:  # the windows that reach this part's cells
            before, after = max((span - 1 - low) // stride, 0), -(-low // stride)
            results, low = results + before + after, low + before * stride
        sizes[cut.axis], outputs[cut.axis], pairs[cut.axis] = cells, results, (low, 0)
        halos.append((before, after))
    window = dataclasses.replace(window, padding=tuple(pairs))
    geometry = window.problem(problem.map, tuple(sizes), tuple(outputs), problem.precision).geometry
    return problem._replace(geometry=geometry), window, tuple(sizes), tuple(halos)
