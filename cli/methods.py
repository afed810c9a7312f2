"""Checks `HANDGRAD_METHODS` before any work is done."""

from .. import ops
from .errors import RunError


def check_methods() -> None:
    """Call it once the devices are set up: reading a plan starts JAX's backend."""
    try:
        with ops.methods():
            pass
    except ValueError as error:
        raise RunError(str(error)) from None
