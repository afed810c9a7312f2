"""Functional operators for JAX, with hand-derived gradients."""

from handgrad.ops._accelerate import accelerate
from handgrad.ops._batch_norm import BatchNormStats, batch_norm, sync_batch_norm
from handgrad.ops._conv import conv, conv_transpose, conv_weight_grad
from handgrad.ops._fold import fold_batch_norm
from handgrad.ops._lax_bridge import conv_general_dilated
from handgrad.ops._losses import binary_cross_entropy, binary_cross_entropy_with_logits

__all__ = [
    "BatchNormStats",
    "accelerate",
    "batch_norm",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "conv",
    "conv_general_dilated",
    "conv_transpose",
    "conv_weight_grad",
    "fold_batch_norm",
    "sync_batch_norm",
]
