"""`unfold` and `fold` with windows that tile the image, as a ViT's patches do: one transpose."""

from ..._core.cases import Patches
from ..._core.methods import Method
from ...patches import rearranged


def _tiles_the_image(pool: Patches) -> bool:
    return all(
        (axis.stride, axis.dilation, axis.padding, axis.inputs % axis.kernel) == (axis.kernel, 1, (0, 0), 0)
        for axis in pool.windows
    )


METHOD = Method("tiling", lambda pool, x: rearranged(pool, x, lambda _, listed: listed), _tiles_the_image)
