"""ResNet (He et al., 2015) and ResNeXt (Xie et al., 2016), with timm's and torchvision's tensor names.

A bottleneck strides in its 3x3 convolution, as theirs do. `apply` reads the architecture off the tensors.
"""

import itertools
import os
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from handgrad import ops
from handgrad.models import _images, _weights
from handgrad.models._layers import (
    AxisName,
    Layers,
    Plan,
    Shape,
    Tensors,
    at_least_float32,
    max_pool,
    require_positive,
)

__all__ = ["apply", "features", "fold_batch_norms", "init", "load_pretrained", "preprocess", "replace_head"]

# Blocks in each of the four stages. From 50 on they are bottlenecks.
_DEPTHS = {
    10: (1, 1, 1, 1),
    18: (2, 2, 2, 2),
    34: (3, 4, 6, 3),
    50: (3, 4, 6, 3),
    101: (3, 4, 23, 3),
    152: (3, 8, 36, 3),
}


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
    if depth not in _DEPTHS:
        raise ValueError(f"depth must be one of {', '.join(map(str, _DEPTHS))}, not {depth!r}")
    if depth < 50 and (groups != 1 or width_per_group is not None):
        raise ValueError(
            f"groups and width_per_group need bottleneck blocks: a depth of 50 or more, not {depth}"
        )
    if width_per_group is None:
        width_per_group = width if groups == 1 else max(2 * width // groups, 1)
    require_positive(width_per_group=width_per_group)
    stem = (width, in_channels, 3, 3) if small_images else (width, in_channels, 7, 7)
    return _plan(depth, stem, groups, width_per_group, num_classes).draw(key)


def apply(
    params: Tensors,
    state: Tensors,
    x: ArrayLike,
    *,
    training: bool = True,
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
    x, state = features(params, state, x, training=training, axis_name=axis_name, mask=mask)
    head = Layers(params, state, training, axis_name, mask)
    return head.dense("fc", at_least_float32(x).mean((1, 2))), state


def features(
    params: Tensors,
    state: Tensors,
    x: ArrayLike,
    *,
    training: bool = True,
    axis_name: AxisName = None,
    mask: ArrayLike | None = None,
) -> tuple[Array, Tensors]:
    """`apply` up to the pooling and the head: `(N, H / 32, W / 32, C)`, or `/ 8` with `small_images`.

    >>> params, state = init(jax.random.key(0), 10, num_classes=5, width=4)
    >>> images = np.ones((2, 64, 64, 3), "float32")
    >>> jax.eval_shape(lambda x: features(params, state, x, training=False)[0], images).shape
    (2, 2, 2, 32)
    """
    layers = Layers(params, state, training, axis_name, mask)

    def unit(conv: str, x: Array, stride: int = 1) -> Array:
        x = layers.conv(conv, x, stride=stride)
        return x if f"{conv}.bias" in params else layers.norm(_norm_after(conv), x)  # a bias is a folded norm

    _, in_channels, stem_size, _ = params["conv1.weight"].shape
    x = layers.input(x, "H", "W", in_channels)
    x = jax.nn.relu(unit("conv1", x) if stem_size == 3 else max_pool(unit("conv1", x, 2), 3))
    for stage in (1, 2, 3, 4):
        for index in range(
            sum(n.startswith(f"layer{stage}.") and n.endswith("conv1.weight") for n in params)
        ):
            name, stride = f"layer{stage}.{index}", 2 if stage > 1 and index == 0 else 1
            y = x
            *inner, last = (1, stride, 1) if f"{name}.conv3.weight" in params else (stride, 1)
            for number, step in enumerate(inner, 1):
                y = jax.nn.relu(unit(f"{name}.conv{number}", y, step))
            y = unit(f"{name}.conv{len(inner) + 1}", y, last)
            if f"{name}.downsample.0.weight" in params:
                x = unit(f"{name}.downsample.0", x, stride)
            x = jax.nn.relu(x + y)
    return x, layers.state


def load_pretrained(source: str | os.PathLike[str]) -> tuple[Tensors, Tensors]:
    """Returns float32 `(params, state)` from a Hugging Face name, a `.safetensors` file or its folder.

    A hub name looks like `"timm/resnet18.a1_in1k"`. If the tensors are not those of any network that
    `init` makes, the `ValueError` lists each one that is missing, misshapen or unexpected.

    >>> import tempfile
    >>> from handgrad.models import save_weights
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     save_weights(f"{folder}/model.safetensors", *init(jax.random.key(0), 10, num_classes=5, width=4))
    ...     params, state = load_pretrained(folder)
    >>> params["fc.weight"].shape
    (5, 32)
    """
    params, state = _weights.load_weights(_weights.locate(source))
    shapes = {name: x.shape for name, x in (params | state).items()}
    faults = min((_weights.mismatches(shapes, layout) for layout in _likely_layouts(shapes)), key=len)
    if faults:
        raise ValueError("\n  ".join([f"{source} is not a whole ResNet. Beside the closest one:", *faults]))
    return jax.tree.map(lambda x: x.astype(np.float32), (params, state))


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
    pixels = np.array([_images.centre_crop(image, size, crop) for image in batch], np.float32)
    return (pixels.reshape(-1, size, size, 3) / 255 - _images.IMAGENET_MEAN) / _images.IMAGENET_STD


def replace_head(key: Array, params: Tensors, num_classes: int) -> Tensors:
    """Returns `params` with a fresh `fc.weight` `(num_classes, C)` and `fc.bias` `(num_classes,)`.

    >>> params, state = init(jax.random.key(0), 10, num_classes=5, width=4)
    >>> replace_head(jax.random.key(1), params, 2)["fc.weight"].shape
    (2, 32)
    """
    require_positive(num_classes=num_classes)
    plan = Plan()
    plan.weight("fc", (num_classes, params["fc.weight"].shape[1]), std=0.01, bias=num_classes)
    return params | plan.draw(key)[0]


def fold_batch_norms(params: Tensors, state: Tensors) -> tuple[Tensors, Tensors]:
    """Returns `(params, {})` with each batch norm folded into its convolution's weight and a bias `(Cout,)`.

    `apply` then gives what it gave with `training=False`, up to rounding.

    >>> params, state = fold_batch_norms(*init(jax.random.key(0), 10, num_classes=5, width=4))
    >>> state, "bn1.weight" in params, params["conv1.bias"].shape
    ({}, False, (4,))
    """
    folded = dict(params)
    for conv in (name.removesuffix(".weight") for name, x in params.items() if x.ndim == 4):
        if f"{conv}.bias" not in params:
            norm = _norm_after(conv)
            scale, shift = folded.pop(f"{norm}.weight"), folded.pop(f"{norm}.bias")
            stats = ops.BatchNormStats(state[f"{norm}.running_mean"], state[f"{norm}.running_var"])
            weight, bias = ops.fold_batch_norm(params[f"{conv}.weight"], None, scale, shift, stats)
            folded[f"{conv}.weight"], folded[f"{conv}.bias"] = weight, bias
    return folded, {}


def _norm_after(conv: str) -> str:
    return conv.replace("conv", "bn").replace("downsample.0", "downsample.1")


def _plan(depth: int, stem: Shape, groups: int, per_group: int, classes: int, folded: bool = False) -> Plan:
    plan = Plan()

    def unit(conv: str, *shape: int, scale: float = 1.0) -> None:
        plan.weight(conv, shape, bias=shape[0] * folded)
        if not folded:
            plan.norm(_norm_after(conv), shape[0], scale=scale)

    unit("conv1", *stem)
    inputs = stem[0]
    for stage, blocks in enumerate(_DEPTHS[depth]):
        outputs, hidden = stem[0] * 2**stage * (1 if depth < 50 else 4), groups * per_group * 2**stage
        for name in (f"layer{stage + 1}.{index}" for index in range(blocks)):
            # With its last scale at 0, a block starts as the identity.
            if depth < 50:
                unit(f"{name}.conv1", outputs, inputs, 3, 3)
                unit(f"{name}.conv2", outputs, outputs, 3, 3, scale=0.0)
            else:
                unit(f"{name}.conv1", hidden, inputs, 1, 1)
                unit(f"{name}.conv2", hidden, hidden // groups, 3, 3)
                unit(f"{name}.conv3", outputs, hidden, 1, 1, scale=0.0)
            if inputs != outputs:
                unit(f"{name}.downsample.0", outputs, inputs, 1, 1)
            inputs = outputs
    plan.weight("fc", (classes, inputs), std=0.01, bias=classes)
    return plan


def _likely_layouts(shapes: Mapping[str, Shape]) -> Iterator[dict[str, Shape]]:
    """The networks that a file may hold. Any tensor may be wrong, so each size has several sources."""

    def sizes(default: int, axis: int, *names: str) -> list[int]:
        found = [shapes[name][axis] for name in names if len(shapes.get(name, ())) > axis]
        return list(dict.fromkeys(filter(None, [default, *found])))

    stems = itertools.product(sizes(64, 0, "conv1.weight", "bn1.weight"), sizes(3, 1, "conv1.weight"), (7, 3))
    grouped = (shapes.get(f"layer1.{index}.conv2.weight", ()) for index in range(3))
    groupings = {(s[0] // s[1], s[1]) for s in grouped if len(s) == 4 and s[0] >= s[1] > 0} or {(1, 64)}
    heads = sizes(1000, 0, "fc.bias", "fc.weight")
    folded = not any(name.endswith("running_mean") for name in shapes) and "conv1.bias" in shapes
    for depth, (width, channels, k), grouping, classes in itertools.product(_DEPTHS, stems, groupings, heads):
        yield _plan(depth, (width, channels, k, k), *grouping, classes, folded).shapes
