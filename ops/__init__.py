"""Functional operators for JAX, with hand-derived gradients. The modules' own paths are private."""

from . import _fast  # noqa: F401 (its methods register themselves)
from ._tools.accelerate import accelerate
from ._tools.explain import explain
from ._tools.lax_convolutions import conv_general_dilated
from ._tools.saveable import saveable
from ._tools.switch import methods
from ._tools.tune import tune
from .affine import affine_grid
from .causal import causal_conv
from .conv_norm import conv_batch_norm, fold_batch_norm
from .convolution import conv, conv_transpose, conv_weight_grad
from .deformable import deform_conv, deformable_attention
from .losses import binary_cross_entropy, binary_cross_entropy_with_logits
from .normalisation import BatchNormStats, batch_norm, group_norm, instance_norm, sync_batch_norm
from .patches import fold, pixel_shuffle, pixel_unshuffle, unfold
from .pooling import adaptive_avg_pool, adaptive_max_pool, avg_pool, max_pool
from .regions import roi_align
from .resizing import resize
from .sampling import grid_sample
from .unpooling import max_unpool

__all__ = [
    "BatchNormStats",
    "accelerate",
    "adaptive_avg_pool",
    "adaptive_max_pool",
    "affine_grid",
    "avg_pool",
    "batch_norm",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "causal_conv",
    "conv",
    "conv_batch_norm",
    "conv_general_dilated",
    "conv_transpose",
    "conv_weight_grad",
    "deform_conv",
    "deformable_attention",
    "explain",
    "fold",
    "fold_batch_norm",
    "grid_sample",
    "group_norm",
    "instance_norm",
    "max_pool",
    "max_unpool",
    "methods",
    "pixel_shuffle",
    "pixel_unshuffle",
    "resize",
    "roi_align",
    "saveable",
    "sync_batch_norm",
    "tune",
    "unfold",
]


def __dir__() -> list[str]:
    return __all__
