"""A transposed convolution to few channels, by its phases: side by side, they make fewer rows to add up."""

import functools

from .. import phases
from ..geometry import solver
from . import patches

solve = solver(input_grad=functools.partial(phases.input_grad, at_stride_1=patches.input_grad))
