"""Every refusal, with the words that its message must hold."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from handgrad import ops


def ones(*shape, dtype="float32"):
    return np.ones(shape, dtype)


STATS = ops.BatchNormStats(ones(4), ones(4))
# Right calls, which each row below spoils.
conv = functools.partial(ops.conv, x=ones(2, 4, 8, 8), weight=ones(6, 4, 3, 3))
transpose = functools.partial(ops.conv_transpose, x=ones(2, 4, 8, 8), weight=ones(4, 6, 3, 3))
weight_grad = functools.partial(ops.conv_weight_grad, x=ones(2, 4, 8, 8), dy=ones(2, 6, 6, 6), kernel_size=3)
causal = functools.partial(ops.causal_conv, x=ones(2, 6, 8), weight=ones(6, 1, 4))
norm = functools.partial(ops.batch_norm, x=ones(2, 4, 8), training=True)
sync = functools.partial(ops.sync_batch_norm, x=ones(2, 4, 8), training=True, axis_name="d")
fold = functools.partial(
    ops.fold_batch_norm, weight=ones(4, 6, 3), bias=None, scale=None, shift=None, stats=STATS
)
loss = functools.partial(ops.binary_cross_entropy_with_logits, logits=ones(4, 3), target=ones(4, 3))
group = functools.partial(ops.group_norm, x=ones(2, 4, 9), groups=2)
max_pool = functools.partial(ops.max_pool, x=ones(2, 4, 8, 8), window=2)
avg_pool = functools.partial(ops.avg_pool, x=ones(2, 4, 8, 8), window=2)
adaptive_max = functools.partial(ops.adaptive_max_pool, x=ones(2, 4, 8, 8), output_size=2)
adaptive_avg = functools.partial(ops.adaptive_avg_pool, x=ones(2, 4, 8, 8), output_size=2)
resize = functools.partial(ops.resize, x=ones(2, 4, 8, 8))
sample = functools.partial(ops.grid_sample, x=ones(2, 4, 8, 8), grid=ones(2, 5, 6, 2))
affine = functools.partial(ops.affine_grid, theta=ones(2, 2, 3), size=(5, 6))
unfold = functools.partial(ops.unfold, x=ones(2, 4, 8, 8), window=3)
refold = functools.partial(ops.fold, patches=ones(2, 18, 6, 6), output_size=8, window=3)
unpool = functools.partial(ops.max_unpool, y=ones(2, 4, 3), indices=ones(2, 4, 3, dtype=int), output_size=6)
shuffle = functools.partial(ops.pixel_shuffle, x=ones(2, 4, 8, 8), factor=2)
unshuffle = functools.partial(ops.pixel_unshuffle, x=ones(2, 4, 8, 8), factor=2)
roi = functools.partial(
    ops.roi_align, x=ones(2, 4, 8, 8), boxes=ones(2, 5, 4), output_size=2, aligned=True, sampling_ratio=2
)
deform = functools.partial(
    ops.deform_conv, x=ones(2, 4, 8, 8), offset=ones(2, 18, 6, 6), weight=ones(6, 4, 3, 3)
)
LEVEL = ones(2, 4, 5, 3, 8)
attend = functools.partial(
    ops.deformable_attention, values=[LEVEL], points=ones(2, 7, 3, 1, 4, 2), weights=ones(2, 7, 3, 1, 4)
)


def mapped_sync(**options):
    return jax.vmap(lambda x: sync(x=x, **options), axis_name="d")(ones(4, 2, 4))


def traced(function, **options):
    return jax.jit(function)(**options)


REFUSALS = [
    (conv, {"x": None}, TypeError, "x must be a numeric array, got None"),
    (conv, {"weight": "kernel"}, TypeError, "weight must be a numeric array, got str"),
    (conv, {"weight": ones(6, 4)}, ValueError, "weight must have … 1, 2 or 3 spatial axes, got shape (6, 4)"),
    (conv, {"weight": ones(6, 4, 0, 3)}, ValueError, "at least one tap"),
    (conv, {"x": ones(8, 8)}, ValueError, "x must have 4 axes (3 without a batch) … got shape (8, 8)"),
    (conv, {"x": ones(2, 4, 0, 8)}, ValueError, "at least one cell"),
    (
        conv,
        {"x": ones(2, 8, 8, 4)},
        ValueError,
        "has 8 channels … expects 4; x looks channels-last: pass layout=",
    ),
    (conv, {"layout": "NHWC"}, ValueError, "x looks channels-first"),
    (conv, {"weight": ones(3, 3, 4, 6)}, ValueError, "pass kernel_layout='HWIO'"),
    (conv, {"weight": ones(4, 1, 3, 3)}, ValueError, "needs groups=4"),
    (
        conv,
        {"weight": ones(6, 1, 3, 3), "groups": 4},
        ValueError,
        "groups=4 must divide the 6 output channels",
    ),
    (conv, {"groups": 0}, ValueError, "groups must be at least 1, got 0"),
    (conv, {"bias": ones(4)}, ValueError, "bias must have shape (6,) … got shape (4,)"),
    (conv, {"bias": ones(6, 1, 1)}, ValueError, ".ravel()"),
    (conv, {"stride": 1.5}, TypeError, "stride must be an int, got 1.5"),
    (conv, {"stride": True}, TypeError, "stride must be an int, got True"),
    (conv, {"stride": (1, 1, 1)}, ValueError, "stride must be … (2 here), got (1, 1, 1)"),
    (conv, {"dilation": 4}, ValueError, "spans (9, 9) cells … only (8, 8) with padding"),
    (conv, {"padding": -1}, ValueError, "padding must be non-negative, got -1"),
    (conv, {"padding": "full"}, ValueError, "padding must be one of 'valid' … got 'full'"),
    (conv, {"padding": [1, 2, 3, 4]}, ValueError, "Paddle … [(1, 2), (3, 4)] … ONNX's [(1, 3), (2, 4)]"),
    (conv, {"padding": [(1, 2, 3), 1]}, ValueError, "padding must be a name, an int, or"),
    (conv, {"padding_mode": "edge"}, ValueError, "padding_mode must be one of … 'replicate'"),
    (conv, {"layout": "NHCW"}, ValueError, "layout must be … got 'NHCW'"),
    (conv, {"layout": None}, TypeError, "layout must be … got None"),
    (conv, {"layout": "NCL"}, ValueError, "layout 'NCL' names 3 axes, but x has shape (2, 4, 8, 8)"),
    (conv, {"layout": "CDHW"}, ValueError, "layout 'CDHW' has 3 spatial axes, but the weight … has 2"),
    (conv, {"kernel_layout": "WIO"}, ValueError, "kernel_layout must … 'HWIO' … got 'WIO'"),
    (conv, {"dtype": "int32"}, TypeError, "dtype must be a floating-point or complex type, got int32"),
    (conv, {"dtype": "fp16"}, TypeError, "dtype must be … got 'fp16'"),
    (conv, {"dtype": "float64"}, ValueError, "jax_enable_x64"),
    (conv, {"dtype": "float32", "bias": ones(6, dtype="complex64")}, TypeError, "drop the imaginary part"),
    (conv, {"x": ones(4, 3, dtype="int32"), "weight": ones(1, 4, 1, dtype="int8")}, TypeError, "pass dtype="),
    (conv, {"precision": "exact"}, ValueError, "precision must be … got 'exact'"),
    (
        functools.partial(traced, conv),
        {"stride": 2},
        TypeError,
        "stride must be known while tracing … static",
    ),
    (transpose, {"weight": ones(6, 4, 3, 3)}, ValueError, "pass kernel_layout='OIHW'"),
    (transpose, {"groups": 3}, ValueError, "groups=3 must divide the 4 input channels"),
    (transpose, {"output_padding": 2, "stride": 2}, ValueError, "output_padding must be smaller than stride"),
    (transpose, {"output_padding": 1, "output_size": 18, "stride": 2}, ValueError, "not both"),
    (transpose, {"output_size": 19, "stride": 2}, ValueError, "between (17, 17) and (18, 18) … got (19, 19)"),
    (transpose, {"output_padding": 1, "stride": 2, "padding": "same"}, ValueError, "pass output_size"),
    (transpose, {"padding": "causal", "stride": 2}, ValueError, "(0, k - stride) … [(0, 1), (0, 1)]"),
    (transpose, {"padding": 5}, ValueError, "crops the output to size (0, 0)"),
    (
        weight_grad,
        {"kernel_size": 2},
        ValueError,
        "dy must have … spatial size (7, 7) … got shape (2, 6, 6, 6)",
    ),
    (weight_grad, {"dy": ones(3, 6, 6, 6)}, ValueError, "with batch (2,)"),
    (weight_grad, {"groups": 4}, ValueError, "groups=4 must divide the 6 channels of dy"),
    (weight_grad, {"kernel_size": (3,) * 4}, ValueError, "must give 1, 2 or 3 spatial axes"),
    (causal, {"x": ones(2, 6, 8, 8)}, ValueError, "x must have a batch, channels and time … (2, 6, 8, 8)"),
    (causal, {"x": ones(2, 6), "layout": "NC"}, ValueError, "a single token needs a time axis of 1"),
    (causal, {"x": ones(2, 8, 6)}, ValueError, "weight must have shape (8, 1, k) … x looks channels-last"),
    (causal, {"weight": ones(6, 4)}, ValueError, "shape (6, 1, k) … got shape (6, 4) … weight[:, None]"),
    (causal, {"weight": ones(4, 1, 6)}, ValueError, "pass kernel_layout='LIO'"),
    (causal, {"weight": ones(6, 1, 0)}, ValueError, "with k at least 1"),
    (causal, {"kernel_layout": "LIO"}, ValueError, "weight must have shape (k, 1, 6)"),
    (causal, {"bias": ones(8)}, ValueError, "bias must have shape (6,), one value per channel"),
    (causal, {"state": ones(2, 6, 4)}, ValueError, "state must have shape (2, 6, 3) … got shape (2, 6, 4)"),
    (causal, {"segment_ids": ones(2, 8)}, TypeError, "segment_ids must be integers, got float32"),
    (causal, {"segment_ids": ones(8, dtype=int)}, ValueError, "segment_ids must have shape (2, 8)"),
    (causal, {"segment_ids": ones(2, 8, dtype=int) << 32}, ValueError, "segment_ids must fit in int32"),
    (causal, {"lengths": ones(2, 8, dtype=int)}, ValueError, "lengths must have shape (2,)"),
    (causal, {"lengths": [3, 9]}, ValueError, "lengths must lie between 0 and x's 8 tokens, got 3 to 9"),
    (causal, {"activation": "silu"}, TypeError, "activation must be a function, such as jax.nn.silu"),
    (causal, {"activation": jnp.sum}, ValueError, "activation must be elementwise"),
    (causal, {"dilation": 0}, ValueError, "dilation must be at least 1"),
    (norm, {"x": ones(4)}, ValueError, "a batch axis and a channel axis, got shape (4,)"),
    (norm, {"x": ones(2, 4, dtype="uint8")}, TypeError, "x must be floating-point, got uint8"),
    (norm, {"x": ones(2, 4, dtype="complex64")}, TypeError, "x must be real"),
    (norm, {"scale": ones(8)}, ValueError, "scale must have shape (4,) … x looks channels-last"),
    (norm, {"stats": (ones(4), ones(3))}, ValueError, "stats.var must have shape (4,)"),
    (norm, {"stats": ones(4)}, TypeError, "stats must be a BatchNormStats"),
    (
        norm,
        {"stats": (ones(4, dtype=jnp.bfloat16),) * 2},
        TypeError,
        "got bfloat16: 16-bit running statistics",
    ),
    (norm, {"training": False}, ValueError, "training=False needs stats"),
    (norm, {"training": "False"}, TypeError, "training must be True or False"),
    (norm, {"decay": 1.5}, ValueError, "decay must lie between 0 and 1, got 1.5"),
    (norm, {"eps": -1}, ValueError, "eps must lie between 0"),
    (norm, {"eps": ones(4)}, ValueError, "eps must be a scalar"),
    (
        norm,
        {"mask": ones(8)},
        ValueError,
        "mask must have shape (2,) or (2, 8) or (2, 4, 8) … got shape (8,)",
    ),
    (norm, {"mask": ones(2) / 2}, ValueError, "mask must hold booleans"),
    (sync, {}, ValueError, "axis_name 'd' is not an axis of an enclosing"),
    (
        sync,
        {"axis_name": None, "axis_index_groups": [[0]]},
        ValueError,
        "axis_index_groups needs an axis_name",
    ),
    (mapped_sync, {"axis_index_groups": [[0, 1], [1, 2]]}, ValueError, "each index from 0 to 3 once"),
    (mapped_sync, {"axis_index_groups": [0, 1, 2, 3]}, ValueError, "axis_index_groups must be lists"),
    (fold, {"transposed": True}, ValueError, "stats.mean must have shape (6,) … check transposed=True"),
    (fold, {"groups": 3}, ValueError, "groups=3 must divide the 4 channels"),
    (group, {"groups": 3}, ValueError, "groups=3 must divide the 4 channels … x looks channels-last"),
    (group, {"groups": 0}, ValueError, "groups must be at least 1"),
    (group, {"scale": ones(2)}, ValueError, "scale must have shape (4,), one value per channel"),
    (group, {"axis_name": "rows"}, ValueError, "axis_name 'rows' is not an axis of an enclosing"),
    (ops.instance_norm, {"x": ones(4, 8)}, ValueError, "a spatial axis, got shape (4, 8): one example"),
    (max_pool, {"x": ones(8, 8)}, ValueError, "1, 2 or 3 spatial axes, got shape (8, 8): one example needs"),
    (max_pool, {"x": ones(4, 8, 8), "window": (2, 2)}, ValueError, "names 2 spatial axes … such as 'CHW'"),
    (max_pool, {"x": ones(2, 4, 8, dtype="complex64")}, TypeError, "x must be real"),
    (max_pool, {"window": 0}, ValueError, "window must be at least 1"),
    (max_pool, {"window": 9}, ValueError, "window (9, 9) spans … only (8, 8) with padding"),
    (max_pool, {"window": 10, "stride": 2, "ceil_mode": True}, ValueError, "window (10, 10) spans"),
    (max_pool, {"padding": 2}, ValueError, "leaves a window of (2, 2) … with no cell of x"),
    (max_pool, {"ceil_mode": "yes"}, TypeError, "ceil_mode must be True or False"),
    (avg_pool, {"x": ones(2, 4, 8, dtype="uint8")}, TypeError, "x must be floating-point, got uint8"),
    (avg_pool, {"stride": 1.5}, TypeError, "stride must be an int, got 1.5"),
    (adaptive_avg, {"output_size": (2, 0)}, ValueError, "output_size must be at least 1"),
    (adaptive_avg, {"x": ones(2, 4, 0)}, ValueError, "at least one cell along each spatial axis"),
    (adaptive_max, {"output_size": (1, 2, 3, 4)}, ValueError, "output_size must be an int or one per"),
    (resize, {}, ValueError, "pass either size or scale, got size=None and scale=None"),
    (resize, {"size": 4, "scale": 2}, ValueError, "pass either size or scale, got size=4 and scale=2"),
    (resize, {"size": (2, 4, 16, 16)}, ValueError, "size must be an int or one per spatial axis (2 here)"),
    (resize, {"scale": 0.1}, ValueError, "leave at least one cell of x's size (8, 8), got 0.1"),
    (resize, {"scale": np.nan}, ValueError, "scale must be finite"),
    (resize, {"scale": "2"}, TypeError, "scale must be a number"),
    (functools.partial(traced, resize), {"scale": 2.0}, TypeError, "scale must be known while tracing"),
    (resize, {"size": 4, "method": "area"}, ValueError, "method must be one of 'nearest'"),
    (resize, {"size": 4, "align_corners": True}, ValueError, "align_corners=True needs method 'linear'"),
    (resize, {"size": 4, "antialias": True}, ValueError, "antialias=True needs method 'linear'"),
    (resize, {"x": ones(2, 4, 8, dtype=int), "size": 4, "method": "linear"}, TypeError, "floating-point"),
    (sample, {"grid": ones(2, 2, 5, 6)}, ValueError, "grid must have shape (2, ..., 2) … coordinates last"),
    (sample, {"grid": ones(1, 5, 6, 2)}, ValueError, "grid must have shape (2, ..., 2) … got (1, 5, 6, 2)"),
    (sample, {"grid": ones(2)}, ValueError, "grid must have shape (2, ..., 2)"),
    (sample, {"x": ones(2, 4, 8, 8, dtype="uint8")}, TypeError, "x must be floating-point"),
    (sample, {"padding_mode": "circular"}, ValueError, "padding_mode must be one of 'zeros', 'border'"),
    (sample, {"method": "area"}, ValueError, "method must be one of 'nearest'"),
    (sample, {"normalised": "no"}, TypeError, "normalised must be True or False"),
    (affine, {"theta": ones(2, 3, 3)}, ValueError, "theta must have shape … got (2, 3, 3)"),
    (affine, {"size": (2, 4, 5, 6)}, ValueError, "size must be spatial only"),
    (unfold, {"dilation": 4}, ValueError, "window (3, 3) spans (9, 9) cells"),
    (refold, {"stride": 2}, ValueError, "patches must have spatial size (3, 3) … got shape (2, 18, 6, 6)"),
    (refold, {"patches": ones(2, 12, 6, 6)}, ValueError, "a multiple of 9 channels"),
    (
        refold,
        {"patches": ones(2, 18, 36), "output_size": (8, 8)},
        ValueError,
        "patches must be an image of windows",
    ),
    (shuffle, {"factor": 3}, ValueError, "x must have a multiple of 9 channels"),
    (shuffle, {"factor": 0}, ValueError, "factor must be at least 1"),
    (unshuffle, {"factor": 3}, ValueError, "factor (3, 3) must divide x's spatial size, got (8, 8)"),
    (roi, {"x": ones(4, 8, 8)}, ValueError, "x must have 2 spatial axes … 'CHW'"),
    (roi, {"x": ones(2, 4, 8, 8, dtype=int)}, TypeError, "x must be floating-point"),
    (roi, {"boxes": ones(5, 5)}, ValueError, "boxes must have shape (2, K, 4) … no column for its number"),
    (roi, {"boxes": ones(1, 5, 4)}, ValueError, "boxes must have shape (2, K, 4) … got (1, 5, 4)"),
    (roi, {"boxes": [ones(1, 4), ones(3, 4)]}, TypeError, "boxes must be a numeric array, got list"),
    (roi, {"sampling_ratio": -1}, ValueError, "sampling_ratio must be at least 1, or None to adapt"),
    (roi, {"sampling_ratio": 2.0}, TypeError, "sampling_ratio must be an int"),
    (roi, {"spatial_scale": 0}, ValueError, "spatial_scale must be positive and finite"),
    (roi, {"spatial_scale": (1, 1)}, ValueError, "spatial_scale must be a scalar"),
    (roi, {"aligned": None}, TypeError, "aligned must be True or False"),
    (
        deform,
        {"offset": ones(2, 18, 8, 8)},
        ValueError,
        "offset must have shape (2, 18, 6, 6) … the result's size",
    ),
    (deform, {"offset": ones(2, 6, 6, 18)}, ValueError, "offset must have shape … laid out as x is"),
    (deform, {"offset": ones(2, 54, 6, 6)}, ValueError, "a G that divides x's 4"),
    (deform, {"mask": ones(2, 18, 6, 6)}, ValueError, "mask must have shape (2, 9, 6, 6)"),
    (deform, {"weight": ones(6, 2, 3, 3)}, ValueError, "a grouped convolution needs groups=2"),
    (deform, {"x": ones(2, 4, 8, 8, dtype="complex64")}, TypeError, "deform_conv takes real numbers only"),
    (attend, {"values": ones(2, 20, 3, 8)}, TypeError, "values must be a list … split a flat array by level"),
    (attend, {"values": [LEVEL, LEVEL[..., :4]]}, ValueError, "values must each be (N, H, W, heads, D)"),
    (
        attend,
        {"values": [LEVEL[:, :0]]},
        ValueError,
        "H, W, heads and P must each be at least 1",
    ),
    (attend, {"values": [LEVEL] * 2}, ValueError, "points must have shape (2, Q, 3, 2, P, 2)"),
    (attend, {"weights": ones(2, 7, 3, 4)}, ValueError, "weights must have shape (2, 7, 3, 1, 4)"),
    (unpool, {"indices": ones(2, 4, 3)}, TypeError, "indices must be integers, got float32"),
    (unpool, {"indices": ones(2, 3, 4, dtype=int)}, ValueError, "indices must have y's shape (2, 4, 3)"),
    (unpool, {"output_size": 1}, ValueError, "indices must name cells of output_size (1,), got 1 to 1"),
    (unpool, {"output_size": 2**31}, ValueError, "fewer than 2**31 cells"),
    (max_pool, {"return_indices": "yes"}, TypeError, "return_indices must be True or False"),
    (loss, {"target": ones(3)}, ValueError, "target must … (4, 3), got shape (3,)"),
    (loss, {"weight": ones(4)}, ValueError, "weight must broadcast … (4, 3), got shape (4,)"),
    (loss, {"pos_weight": ones(2, 4, 3)}, ValueError, "pos_weight must broadcast"),
    (loss, {"mask": ones(3)}, ValueError, "mask must have shape (4,) or (4, 3)"),
    (loss, {"reduction": "average"}, ValueError, "reduction must be one of 'mean', 'sum', 'none'"),
    (ops.accelerate, {"fn": 3}, TypeError, "fn must be callable, got int"),
]


@pytest.mark.parametrize(
    ("function", "arguments", "error", "words"), REFUSALS, ids=[row[3] for row in REFUSALS]
)
def test_refusal(function, arguments, error, words):
    with pytest.raises(error, match=".*".join(map(re.escape, words.split(" … ")))):
        function(**arguments)
