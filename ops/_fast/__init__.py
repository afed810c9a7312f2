"""Every method but the plain ones, with the rules that pick them and the hints that steer the compiler.

Each platform's `rules` offers its methods to the operators. With this folder emptied, all still work.
"""

from . import causal  # noqa: F401
from .cpu import rules as _cpu  # noqa: F401
from .gpu import rules as _gpu  # noqa: F401
from .tpu import rules as _tpu  # noqa: F401
