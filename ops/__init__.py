"""Functional operators for JAX, with hand-derived gradients."""

from ._conv.api import conv, conv_transpose, conv_weight_grad
from ._lax.accelerate import accelerate
from ._lax.bridge import conv_general_dilated
from ._losses.binary import binary_cross_entropy, binary_cross_entropy_with_logits
from ._methods.context import methods
from ._norm.batch import BatchNormStats, batch_norm, sync_batch_norm
from ._norm.fold import fold_batch_norm
from ._norm.fused import conv_batch_norm
from ._norm.group import group_norm, instance_norm
from ._pool.api import adaptive_avg_pool, adaptive_max_pool, avg_pool, max_pool
from ._pool.unpool import max_unpool
from ._resize.api import resize
from ._tuning.explain import explain
from ._tuning.tune import tune
from ._unfold.api import fold, unfold
from ._warp.affine import affine_grid
from ._warp.api import grid_sample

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
    "conv",
    "conv_batch_norm",
    "conv_general_dilated",
    "conv_transpose",
    "conv_weight_grad",
    "explain",
    "fold",
    "fold_batch_norm",
    "grid_sample",
    "group_norm",
    "instance_norm",
    "max_pool",
    "max_unpool",
    "methods",
    "resize",
    "sync_batch_norm",
    "tune",
    "unfold",
]
