"""ResNet (He et al., 2015) and ResNeXt (Xie et al., 2016), with timm's and torchvision's tensor names.

A bottleneck strides in its 3x3 convolution, as theirs do. `apply` reads the architecture off the tensors.
"""

import math
import os
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from .. import ops
from ._extra import needs_train_extra
from ._hub_configs import timm_recipe
from ._layers import (
    AxisName,
    Layers,
    Plan,
    Tensors,
    at_least_float32,
    fold_norms,
    require_positive,
)
from ._pretrained import open_resnet
from ._resnet_plan import DEPTHS, Architecture, block_names

__all__ = ["apply", "features", "fold_batch_norms", "init", "load_pretrained", "preprocess", "replace_head"]


def init(
    key: Array,
    depth: int = 18,
    *,
    num_classes: int = 1000,
    in_channels: int = 3,
    width: int = 64,
    groups: int = 1,
    width_per_group: int | None = None,
    small_images: bool = False,
) -> tuple[Tensors, Tensors]:
    """Returns `(params, state)` for images of shape `(H, W, in_channels)`.

    `depth` is 10, 18, 34, 50, 101 or 152, and `width` the stem's channel count. `groups` makes a ResNeXt
    from depth 50 on: ResNeXt-50 32x4d is `init(key, 50, groups=32)`. `width_per_group` is that 4, by
    default `2 * width / groups`, or `width` for one group. With `small_images`, for sides of about 32,
    the stem is 3x3 with no stride or pooling.

    >>> params, state = init(jax.random.key(0), 10, num_classes=5, width=4)
    >>> params["layer2.0.conv1.weight"].shape, state["bn1.running_mean"].shape
    ((8, 4, 3, 3), (4,))
    """
    require_positive(num_classes=num_classes, in_channels=in_channels, width=width, groups=groups)
    if depth not in DEPTHS:
        raise ValueError(f"depth must be one of {', '.join(map(str, DEPTHS))}, not {depth!r}")
    if depth < 50 and (groups != 1 or width_per_group is not None):
        raise ValueError(
            f"groups and width_per_group need bottleneck blocks: a depth of 50 or more, not {depth}"
        )
    if width_per_group is None:
        width_per_group = width if groups == 1 else max(2 * width // groups, 1)
    require_positive(width_per_group=width_per_group)
    stem = (width, in_channels, 3, 3) if small_images else (width, in_channels, 7, 7)
    return Architecture.standard(depth, stem, groups, width_per_group, num_classes).plan().draw(key)


def apply(
    params: Tensors,
    state: Tensors,
    x: ArrayLike,
    *,
    training: bool,
    axis_name: AxisName = None,
    mask: ArrayLike | None = None,
) -> tuple[Array, Tensors]:
    """Maps images `(N, H, W, in_channels)` to logits `(N, num_classes)`, and returns the new state.

    `training=False` freezes the statistics and keeps every gradient, so it also serves for fine-tuning.

    >>> params, state = init(jax.random.key(0), 10, num_classes=5, width=4)
    >>> forward = jax.jit(apply, static_argnames="training")
    >>> logits, state = forward(params, state, np.ones((2, 32, 32, 3), "float32"), training=False)
    >>> logits.shape
    (2, 5)
    """
    if "fc.weight" not in params:
        raise ValueError(
            "these weights have no head (fc.weight): add one with replace_head, or call features"
        )
    x, state = features(params, state, x, training=training, axis_name=axis_name, mask=mask)
    head = Layers(params, state, training, axis_name, mask)
    return head.dense("fc", at_least_float32(x).mean((1, 2))), state


def features(
    params: Tensors,
    state: Tensors,
    x: ArrayLike,
    *,
    training: bool,
    stages: Sequence[int] | None = None,
    frozen_stages: int | None = None,
    output_stride: int = 32,
    axis_name: AxisName = None,
    mask: ArrayLike | None = None,
) -> tuple[Any, Tensors]:
    """`apply` up to the pooling and the head: `(N, H / 32, W / 32, C)`, or `/ 8` with `small_images`.

    `stages=(1, 2, 3, 4)` gives a list of those stages' maps instead, at strides 4 to 32, and runs no later
    stage. With `frozen_stages=n`, the stem and the first `n` stages use their running statistics, and their
    gradients are zero. An `output_stride` of 16 or 8 dilates the stages that would stride past it.

    >>> params, state = init(jax.random.key(0), 10, num_classes=5, width=4)
    >>> images = np.ones((2, 64, 64, 3), "float32")
    >>> jax.eval_shape(lambda x: features(params, state, x, training=False)[0], images).shape
    (2, 2, 2, 32)
    >>> options = dict(training=True, stages=(1, 4), frozen_stages=1, output_stride=16)
    >>> [y.shape for y in jax.eval_shape(lambda x: features(params, state, x, **options)[0], images)]
    [(2, 16, 16, 4), (2, 4, 4, 32)]
    """
    depths = _depths(params)
    _check_backbone(len(depths), stages, frozen_stages, output_stride)
    frozen = -1 if frozen_stages is None else frozen_stages  # the stem is stage 0
    params = {
        name: jax.lax.stop_gradient(w) if _stage_of(name) <= frozen else w for name, w in params.items()
    }
    layers = Layers(params, state, frozen < 0 and training, axis_name, mask)
    _, in_channels, stem_size, _ = params["conv1.weight"].shape
    x = layers.input(x, "H", "W", in_channels)
    if stem_size == 3:
        x = jax.nn.relu(layers.conv_norm("conv1", x))
    else:
        x = layers.conv_norm("conv1", x, stride=2)
        x = jax.nn.relu(ops.max_pool(x, 3, stride=2, padding=1, layout="channels_last"))

    block = _bottleneck if "layer1.0.conv3.weight" in params else _basic_block
    maps, full_stride, dilation = {}, 1 if stem_size == 3 else 4, 1
    for name, index, stride in block_names(depths[: max(stages)] if stages else depths):
        layers.training, full_stride = index >= frozen and training, full_stride * stride
        # A stride that is left out spreads the taps of every later layer.
        dilations = dilation, (dilation := max(full_stride // output_stride, 1))
        x = maps[index + 1] = block(layers, name, x, stride if dilation == 1 else 1, dilations)
    return [maps[stage] for stage in stages] if stages else x, layers.state


def _depths(params: Tensors) -> list[int]:
    """The number of blocks in each stage."""
    counts = Counter(
        _stage_of(name) for name in params if re.fullmatch(r"layer\d+\.\d+\.conv1\.weight", name)
    )
    return [counts[stage + 1] for stage in range(len(counts))]


def _stage_of(name: str) -> float:
    """The stem's is 0. A tensor that is no part of the backbone comes after every stage."""
    if found := re.match(r"layer(\d+)\.", name):
        return int(found[1])
    return 0 if name.startswith(("conv1.", "bn1.")) else math.inf


def _check_backbone(count: int, stages: Any, frozen_stages: Any, output_stride: Any) -> None:
    def is_among(value: Any, allowed: Sequence[int]) -> bool:
        return isinstance(value, int | np.integer) and not isinstance(value, bool) and value in allowed

    is_list = isinstance(stages, Sequence) and len(stages) > 0
    if stages is not None and not (is_list and all(is_among(each, range(1, count + 1)) for each in stages)):
        raise ValueError(f"stages must be a static list or tuple of ints from 1 to {count}, not {stages!r}")
    if frozen_stages is not None and not is_among(frozen_stages, range(count + 1)):
        raise ValueError(
            f"frozen_stages must be None or a static int from 0 (the stem) to {count}, not {frozen_stages!r}"
        )
    if not is_among(output_stride, (8, 16, 32)):
        raise ValueError(f"output_stride must be a static 8, 16 or 32, not {output_stride!r}")


def _basic_block(layers: Layers, name: str, x: Array, stride: int, dilations: tuple[int, int]) -> Array:
    """Two 3x3 convolutions. `dilations` hold up to the stride, and after it."""
    y = jax.nn.relu(layers.conv_norm(f"{name}.conv1", x, stride, dilations[0]))
    y = layers.conv_norm(f"{name}.conv2", y, 1, dilations[1])
    return jax.nn.relu(_shortcut(layers, name, x, stride) + y)


def _bottleneck(layers: Layers, name: str, x: Array, stride: int, dilations: tuple[int, int]) -> Array:
    """A 1x1 convolution that narrows, a 3x3 one, and a 1x1 one that widens again."""
    y = jax.nn.relu(layers.conv_norm(f"{name}.conv1", x))
    y = jax.nn.relu(layers.conv_norm(f"{name}.conv2", y, stride, dilations[0]))
    y = layers.conv_norm(f"{name}.conv3", y)
    return jax.nn.relu(_shortcut(layers, name, x, stride) + y)


def _shortcut(layers: Layers, name: str, x: Array, stride: int) -> Array:
    """The block's input, through a 1x1 convolution if the block changes its shape."""
    changes_shape = f"{name}.downsample.0.weight" in layers.params
    return layers.conv_norm(f"{name}.downsample.0", x, stride) if changes_shape else x


def load_pretrained(source: str | os.PathLike[str]) -> tuple[Tensors, Tensors]:
    """Returns float32 `(params, state)` from a Hugging Face name, a `.safetensors` file or its folder.

    A hub name looks like `"timm/resnet18.a1_in1k"` or `"microsoft/resnet-50"`. A `config.json` that describes
    another network is refused by name. If the tensors are not those of the ResNet that it describes, or
    without one of any that `init` makes, the `ValueError` lists those missing, misshapen or unexpected.
    Weights that have no head load too, for `features` or `replace_head`.

    >>> import tempfile
    >>> from handgrad.models import save_weights
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     save_weights(f"{folder}/model.safetensors", *init(jax.random.key(0), 10, num_classes=5, width=4))
    ...     params, state = load_pretrained(folder)
    >>> params["fc.weight"].shape
    (5, 32)
    """
    stored = open_resnet(source)
    return stored.params, stored.state


def preprocess(images: Any, *, size: int = 224, crop: float = 0.95) -> np.ndarray:
    """Prepares images as `timm/resnet*.a1_in1k` expect them, as float32 `(N, size, size, 3)`.

    `images` is one image or a list, where an image is a path, a Pillow image, or a uint8 array `(H, W)`
    or `(H, W, C)`; or it is a uint8 array `(N, H, W, C)`. The short side is resized to `size / crop`
    (bicubic), the centre is cut out, and ImageNet's mean and deviation are taken off.

    >>> preprocess(np.zeros((300, 400, 3), np.uint8)).shape
    (1, 224, 224, 3)
    """
    require_positive(size=size)
    if not 0 < crop <= 1:
        raise ValueError(f"crop is the part of the short side to keep, in (0, 1], not {crop!r}")
    batch = images if isinstance(images, list | tuple) or getattr(images, "ndim", 0) == 4 else [images]
    for image in (image for image in batch if hasattr(image, "dtype")):
        if image.dtype != np.uint8:
            raise TypeError(f"an image array must be uint8, from 0 to 255, not {image.dtype}")
        if image.ndim not in (2, 3) or image.shape[2:] not in ((), (1,), (3,), (4,)):
            raise ValueError(
                f"an image array must be (H, W) or (H, W, 1, 3 or 4 channels), not {image.shape}"
            )
    with needs_train_extra("preprocessing"):
        return timm_recipe(size, crop)(list(batch))


def replace_head(key: Array, params: Tensors, num_classes: int) -> Tensors:
    """Returns `params` with a fresh `fc.weight` `(num_classes, C)` and `fc.bias` `(num_classes,)`.

    >>> params, state = init(jax.random.key(0), 10, num_classes=5, width=4)
    >>> replace_head(jax.random.key(1), params, 2)["fc.weight"].shape
    (2, 32)
    """
    require_positive(num_classes=num_classes)
    plan, last = Plan(), f"layer{len(_depths(params))}.0"
    channels = params.get(f"{last}.conv3.weight", params[f"{last}.conv2.weight"]).shape[0]
    plan.weight("fc", (num_classes, channels), std=0.01, bias=num_classes)
    return params | plan.draw(key)[0]


def fold_batch_norms(params: Tensors, state: Tensors) -> tuple[Tensors, Tensors]:
    """Returns `(params, {})` with each batch norm folded into its convolution's weight and a bias `(Cout,)`.

    `apply` then gives what it gave with `training=False`, up to rounding.

    >>> params, state = fold_batch_norms(*init(jax.random.key(0), 10, num_classes=5, width=4))
    >>> state, "bn1.weight" in params, params["conv1.bias"].shape
    ({}, False, (4,))
    """
    return fold_norms(params, state), {}
