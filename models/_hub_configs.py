"""What timm's and Transformers' files say of a ResNet. Anything that handgrad cannot compute is refused."""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from ..pixels.preprocessing import IMAGENET_MEAN, IMAGENET_STD, Preprocessing
from ._layers import Shape
from ._resnet_plan import DEPTHS, Architecture, likely_architectures

Config = dict[str, Any]

_TIMM_NAME = re.compile(r"(?:(?:tv|ssl|swsl|ig|wide)_)?(?:resnet(\d+)(?:_2)?|resnext(\d+)_(\d+)x\d+d)")
_TIMM_FILTERS = {"nearest": 0, "lanczos": 1, "bilinear": 2, "bicubic": 3, "box": 4, "hamming": 5}
# The arguments that change nothing in inference that the tensors do not show.
_HARMLESS_ARGUMENTS = {
    "num_classes",
    "in_chans",
    "drop_rate",
    "drop_path_rate",
    "drop_block_rate",
    "zero_init_last",
}


class Description(NamedTuple):
    name: str
    architectures: Callable[
        [Mapping[str, Shape]], Iterable[Architecture]
    ]  # that tensors of these shapes may be
    classes: list[str] | None
    preprocessing: Preprocessing | None
    problem: str | None = None


def timm_recipe(size: int = 224, crop: float = 0.95, channels: int = 3, **more: Any) -> Preprocessing:
    """By default, that of `timm/resnet*.a1_in1k`."""
    more = {"mean": IMAGENET_MEAN, "std": IMAGENET_STD} | more
    return Preprocessing((size, size, channels), resizing="timm", short_side=math.floor(size / crop), **more)


def describe(read: Callable[[str], Config]) -> Description:
    """`read(name)` gives a JSON file beside the weights, or `{}` if there is none."""
    config = read("config.json")
    if "architecture" in config:
        return _timm(config)
    if config.keys() & {"model_type", "architectures", "depths", "hidden_sizes", "hidden_act"}:
        return _transformers(config, read)
    labels = _labels(config.get("id2label") or config.get("label_names"))
    processor = read("preprocessor_config.json") if config else {}
    return Description(
        "ResNet",
        lambda shapes: likely_architectures(shapes, list(DEPTHS)),
        labels,
        _convnext_recipe(processor, 3) if processor else None,
        config.get("problem_type"),
    )


def timm_name(name: str) -> str:
    """Translates the name of one of Transformers' tensors, and leaves any other alone."""
    name = re.sub(r"^classifier\.1\.", "fc.", re.sub(r"^(?:resnet\.)?embedder\.embedder\.", "layer.0.", name))
    name = re.sub(r"^(?:resnet\.)?encoder\.stages\.(\d+)\.layers", lambda m: f"layer{int(m[1]) + 1}", name)
    for theirs, ours, shortcut in (("convolution", "conv", 0), ("normalization", "bn", 1)):
        name = name.replace(f"shortcut.{theirs}", f"downsample.{shortcut}")
        if found := re.search(rf"layer\.(\d+)\.{theirs}", name):
            name = name.replace(found[0], f"{ours}{int(found[1]) + 1}")
    return name


def _timm(config: Config) -> Description:
    name, facts = config["architecture"], config.get("pretrained_cfg", {}) | config
    found = _TIMM_NAME.fullmatch(name.partition(".")[0])
    if not found or (depth := int(found[1] or found[2])) not in DEPTHS:
        raise NotImplementedError(f"the architecture {name}")
    groups, arguments = int(found[3] or 1), config.get("model_args") or {}
    _require(
        arguments,
        **{key: "avg" if key == "global_pool" else None for key in arguments.keys() - _HARMLESS_ARGUMENTS},
    )
    _require(facts, global_pool="avg", crop_mode="center")
    channels, rows, columns = _counts(facts, "input_size", (3, 224, 224))
    if rows != columns:
        raise NotImplementedError(f"an input of {rows} x {columns}, which is not square")
    preprocessing = timm_recipe(
        rows,
        facts.get("crop_pct") or 0.875,
        channels,
        mean=_numbers(facts.get("mean", IMAGENET_MEAN)),
        std=_numbers(facts.get("std", IMAGENET_STD)),
        resample=_TIMM_FILTERS[facts.get("interpolation", "bicubic")],
    )

    def architectures(shapes: Mapping[str, Shape]) -> Iterable[Architecture]:
        for likely in likely_architectures(shapes, [depth]):
            per_group = likely.hidden[0] // likely.groups if likely.hidden else 0
            yield Architecture.standard(depth, (*likely.stem[:2], 7, 7), groups, per_group, likely.classes)

    return Description(
        name, architectures, _labels(facts.get("label_names") or facts.get("labels")), preprocessing
    )


def _transformers(config: Config, read: Callable[[str], Config]) -> Description:
    has_no_head = config.get("architectures") in (["ResNetModel"], ["ResNetBackbone"])
    _require(
        config,
        model_type="resnet",
        architectures=config["architectures"] if has_no_head else ["ResNetForImageClassification"],
        hidden_act="relu",
        downsample_in_first_stage=False,
        downsample_in_bottleneck=False,
    )
    stem = (*_counts(config, "embedding_size", 64), *_counts(config, "num_channels", 3), 7, 7)
    blocks = _counts(config, "depths", DEPTHS[50], most=1000)
    outputs = _counts(config, "hidden_sizes", (256, 512, 1024, 2048))
    if len(blocks) < len(outputs):
        raise ValueError(f"depths has {len(blocks)} stages, and hidden_sizes {len(outputs)}")
    hidden = None if config.get("layer_type") == "basic" else [size // 4 for size in outputs]

    def architectures(shapes: Mapping[str, Shape]) -> Iterable[Architecture]:
        return [
            Architecture(stem, blocks[: len(outputs)], outputs, hidden, 1, shapes.get("fc.bias", (1000,))[0])
        ]

    processor = read("preprocessor_config.json")
    preprocessing = _convnext_recipe(processor, stem[1]) if processor else None
    return Description(
        "ResNet", architectures, _labels(config.get("id2label")), preprocessing, config.get("problem_type")
    )


def _convnext_recipe(config: Config, channels: int) -> Preprocessing:
    """Transformers prepares a ResNet's images with ConvNeXt's processor."""
    _require(config, do_resize=True, do_center_crop=False)
    kind = config.get("image_processor_type") or config.get("feature_extractor_type") or "ConvNext"
    if not kind.startswith("ConvNext"):
        raise NotImplementedError(f"the image processor {kind}")
    size = config.get("size", 384)
    (size,) = _counts({"size": size["shortest_edge"] if isinstance(size, dict) else size}, "size", 384)
    white = 255 * config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 255
    mean, std = config.get("image_mean", 0.5), config.get("image_std", 0.5)
    mean, std = (mean, std) if config.get("do_normalize", True) else (0, 1)
    return Preprocessing(
        (size, size, channels),
        _numbers(mean, white),
        _numbers(std, white),
        resizing="transformers" if size < 384 else "stretch",
        short_side=int(size / (config.get("crop_pct") or 0.875)),
        resample=config.get("resample", 3),
    )


def _require(config: Config, **supported: object) -> None:
    for key, value in supported.items():
        if config.get(key) not in (None, value):
            raise NotImplementedError(f"{key} {config[key]}")


def _counts(config: Config, key: str, default: Any, most: int = 1 << 16) -> list[int]:
    """A whole number or a list of them, which some writers of JSON spell as 1.0."""
    given = default if config.get(key) is None else config[key]
    values = given if isinstance(given, list | tuple) else [given]
    if not values or not all(isinstance(x, int | float) and 1 <= x <= most and x % 1 == 0 for x in values):
        raise ValueError(f"{key} must hold whole numbers from 1 to {most}, not {given!r}")
    return [int(x) for x in values]


def _numbers(values: Any, divisor: float = 1) -> tuple[float, ...]:
    return tuple(x / divisor for x in (values if isinstance(values, list | tuple) else [values]))


def _labels(labels: Any) -> list[str] | None:
    if isinstance(labels, dict):
        labels = [labels.get(str(index), index) for index in range(max(map(int, labels), default=-1) + 1)]
    return [str(label) for label in labels] if labels else None
