"""The layers to time: a fixed list, and others drawn at random from the kinds that real networks have."""

import csv
import dataclasses
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from handgrad import ops

BATCH_FACTOR = 8  # from these layers' batches, which suit a CPU, to an accelerator's


@dataclasses.dataclass(frozen=True)
class Layer:
    name: str
    batch: int
    in_channels: int
    out_channels: int
    size: tuple[int, ...]
    kernel: int
    stride: int = 1
    padding: int = 0
    dilation: int = 1
    groups: int = 1
    transposed: bool = False

    @property
    def weight_shape(self) -> tuple[int, ...]:
        whole, split = self.out_channels, self.in_channels
        whole, split = (split, whole) if self.transposed else (whole, split)
        return (whole, split // self.groups, *(self.kernel,) * len(self.size))

    @property
    def options(self) -> dict[str, int]:
        return {name: getattr(self, name) for name in ("stride", "padding", "dilation", "groups")}

    @property
    def output_size(self) -> tuple[int, ...]:
        reach = self.dilation * (self.kernel - 1) + 1 - 2 * self.padding
        return tuple(
            (n - 1) * self.stride + reach if self.transposed else (n - reach) // self.stride + 1
            for n in self.size
        )

    def shapes(self, channels_last: bool = True) -> list[tuple[int, ...]]:
        """Of x, w and y: in PyTorch's axis orders, or with the spatial axes before the channels."""
        x, w = (self.batch, self.in_channels, *self.size), self.weight_shape
        y = (self.batch, self.out_channels, *self.output_size)
        return (
            [(x[0], *x[2:], x[1]), (*w[2:], w[1], w[0]), (y[0], *y[2:], y[1])] if channels_last else [x, w, y]
        )

    def times(self, factor: int) -> "Layer":
        return dataclasses.replace(self, batch=factor * self.batch)

    def in_handgrad(self, x: Array, w: Array, channels_last: bool = True) -> Array:
        operator, channels = (ops.conv_transpose, "OI") if self.transposed else (ops.conv, "IO")
        layouts = {"layout": "channels_last", "kernel_layout": "DHW"[-len(self.size) :] + channels}
        return operator(x, w, **self.options, **(layouts if channels_last else {}))

    def in_lax(self, x: Array, w: Array, channels_last: bool = True) -> Array:
        rank, spatial = len(self.size), "DHW"[-len(self.size) :]
        image, kernel = (
            (f"N{spatial}C", f"{spatial}IO") if channels_last else (f"NC{spatial}", f"OI{spatial}")
        )
        stride, input_dilation, padding = self.stride, 1, self.padding
        if self.transposed:
            stride, input_dilation, padding = 1, stride, self.dilation * (self.kernel - 1) - padding
            w, kernel = w if channels_last else jnp.moveaxis(w, (0, 1), (-1, -2)), f"{spatial}IO"
            w = jnp.flip(w, range(rank)).reshape(*w.shape[:-1], self.groups, -1).swapaxes(-1, -3)
            w = w.reshape(*w.shape[:-2], -1)
        per_axis = ([value] * rank for value in (stride, (padding, padding), input_dilation, self.dilation))
        return lax.conv_general_dilated(x, w, *per_axis, (image, kernel, image), self.groups)


def with_gradients(operator: Callable[[Array, Array], Array]) -> Callable[..., tuple[Array, ...]]:
    """From x, w and dy to dx, dw and y."""

    def run(x: Array, w: Array, dy: Array) -> tuple[Array, ...]:
        y, pullback = jax.vjp(operator, x, w)
        return (*pullback(dy), y)

    return run


def listed_layers() -> list[Layer]:
    layers = []
    with Path(__file__).with_name("conv-shapes.csv").open(newline="") as file:
        for row in csv.DictReader(file):
            name, size = row.pop("name"), tuple(map(int, row.pop("input_size").split("x")))
            transposed = row.pop("transposed") == "1"
            layers.append(
                Layer(name, size=size, transposed=transposed, **{k: int(v) for k, v in row.items()})
            )
    return layers


def reported_layers() -> list[Layer]:
    """Kinds that JAX's users report as slow on a GPU, and narrow groups, at the listed layers' scale."""
    return [
        Layer("transposed_3d", 1, 64, 32, (16, 16, 16), 4, 2, 1, transposed=True),
        Layer("transposed_stride_64", 1, 256, 32, (256,), 128, 64, 32, transposed=True),
        Layer("transposed_3d_to_1", 1, 64, 1, (32, 32, 32), 4, 2, 1, transposed=True),
        Layer("patch_embedding", 4, 3, 768, (224, 224), 16, 16),
        Layer("depthwise_3x3", 8, 144, 144, (56, 56), 3, 1, 1, 1, 144),
        Layer("depthwise_1d", 8, 256, 256, (1024,), 15, 1, 7, 1, 256),
        Layer("depthwise_dilated", 2, 256, 256, (65, 65), 3, 1, 6, 6, 256),
        Layer("strided_dilated", 8, 64, 128, (56, 56), 3, 2, 2, 2),
        Layer("depthwise_5x5_strided", 8, 240, 240, (28, 28), 5, 2, 2, 1, 240),
        Layer("resnext_strided", 8, 256, 256, (56, 56), 3, 2, 1, 1, 32),
        Layer("resnext_late", 8, 512, 512, (14, 14), 3, 1, 1, 1, 32),
        Layer("regnet", 8, 216, 216, (28, 28), 3, 1, 1, 1, 9),
    ]


def small_layers() -> list[Layer]:
    """Layers whose weights outweigh their images, at an accelerator's smallest batch, and rare geometries."""
    return [
        Layer("last_strided", 1, 512, 512, (14, 14), 3, 2, 1),
        Layer("from_noise", 1, 128, 512, (1, 1), 4, transposed=True),
        Layer("tiny_strided", 1, 256, 256, (8, 8), 7, 2, 3),
        Layer("patches", 1, 3, 768, (224, 224), 16, 16),
        Layer("dilated_by_3_strided_by_2", 2, 256, 16, (48, 48), 3, 2, 3, 3),
    ]


def slow_on_cpu_layers() -> list[Layer]:
    """Kinds that users report as slow on a CPU: long filters, wide dilations, narrow groups, grey stems."""
    return [
        Layer("blur_grey", 1, 1, 1, (512, 512), 21, 1, 10),
        Layer("blur_colour", 1, 3, 3, (512, 512), 15, 1, 7, 1, 3),
        Layer("ssim_window", 4, 3, 3, (256, 256), 11, 1, 0, 1, 3),
        Layer("filter_colour_dense", 2, 3, 3, (256, 256), 11, 1, 5),
        Layer("audio_filter", 4, 1, 1, (48000,), 255, 1, 127),
        Layer("audio_stereo", 2, 2, 2, (44100,), 513, 1, 256, 1, 2),
        Layer("audio_decimate", 4, 1, 1, (48000,), 129, 4, 64),
        Layer("atrous_24", 2, 256, 256, (33, 33), 3, 1, 24, 24),
        Layer("atrous_36", 2, 512, 256, (32, 32), 3, 1, 36, 36),
        Layer("atrous_depthwise", 4, 256, 256, (33, 33), 3, 1, 18, 18, 256),
        Layer("groups_of_4", 8, 128, 128, (28, 28), 3, 1, 1, 1, 32),
        Layer("groups_of_2", 8, 64, 64, (32, 32), 3, 1, 1, 1, 32),
        Layer("groups_of_8_strided", 8, 192, 192, (28, 28), 3, 2, 1, 1, 24),
        Layer("shuffle_1x1", 8, 240, 240, (28, 28), 1, 1, 0, 1, 3),
        Layer("groups_of_8_1x1", 8, 128, 128, (28, 28), 1, 1, 0, 1, 16),
        Layer("stem_digits", 128, 1, 32, (28, 28), 3, 1, 1),
        Layer("stem_lenet", 128, 1, 6, (28, 28), 5, 1, 2),
        Layer("stem_xray", 4, 1, 64, (224, 224), 7, 2, 3),
        Layer("stem_volume", 1, 1, 16, (48, 48, 48), 3, 1, 1),
    ]


def random_layers(seed: int) -> list[Layer]:
    """One layer of each kind."""
    pick = random.Random(seed).choice

    def image(low: int, high: int, rank: int = 2) -> tuple[int, ...]:
        return tuple(pick(range(low, high + 1)) for _ in range(rank))

    narrow, middle, wide = pick([16, 24, 32]), pick([48, 64, 96]), pick([192, 256, 384])
    k, long, rate, patch, up = (
        pick([3, 5, 7]),
        pick([15, 31, 41]),
        pick([2, 6, 12]),
        pick([14, 16]),
        pick([2, 4, 5]),
    )
    layers = [
        Layer("odd size", pick([3, 5, 7]), middle, pick([40, 72, 112]), image(27, 61), 3, 1, 1),
        Layer("batch 1", 1, wide, wide, image(13, 38), 3, 1, 1),
        Layer("last stage", pick([4, 8, 16]), 512, 512, image(4, 8), 3, 1, 1),
        Layer("large image", 1, narrow, narrow, image(256, 480), 3, 1, 1),
        Layer("tiny images", pick([128, 256, 512]), middle, middle, image(4, 8), 3, 1, 1),
        Layer("grey stem", pick([64, 128]), 1, narrow, (28, 28), k, pick([1, 2]), k // 2),
        Layer("colour stem", pick([4, 8]), 3, narrow, image(160, 224), 3, 2, 1),
        Layer("to colour", pick([2, 4]), middle, 3, image(64, 128), k, 1, k // 2),
        Layer("5x5", pick([8, 16]), narrow, middle, image(24, 36), 5, pick([1, 2]), 2),
        Layer("expansion", pick([8, 16]), narrow, 6 * narrow, image(28, 56), 1),
        Layer("shortcut", pick([8, 16]), wide, 2 * wide, image(14, 28), 1, 2),
        Layer("atrous", pick([1, 2]), wide, 128, image(33, 49), 3, 1, rate, rate),
        Layer("depthwise", pick([4, 16]), wide, wide, image(14, 29), k, pick([1, 2]), k // 2, 1, wide),
        Layer("multiplier", 8, narrow, narrow * pick([2, 4]), image(40, 64), 3, pick([1, 2]), 1, 1, narrow),
        Layer("grouped", 8, wide, wide, image(14, 28), 3, pick([1, 2]), 1, 1, wide // pick([8, 16, 32])),
        Layer("patch embedding", pick([2, 8]), 3, 2 * wide, (224, 224), patch, patch),
        Layer("long 1-D", pick([2, 4]), middle, middle, image(1000, 3000, 1), long, pick([1, 2]), long // 2),
        Layer("depthwise 1-D", 8, wide, wide, image(200, 800, 1), long, 1, long // 2, 1, wide),
        Layer("waveform stem", 4, 1, wide, image(16000, 32000, 1), 10, 5),
        Layer("strided 3-D", pick([1, 2]), narrow, 2 * narrow, image(17, 40, 3), 3, 2, 1),
        Layer("video stem", 1, 3, middle, (8, *image(48, 64)), k, 2, k // 2),
        Layer("decoder", pick([4, 16]), wide, middle, image(9, 24), pick([3, 4]), 2, 1, transposed=True),
        Layer("decoder 1-D", 2, wide, wide // 2, image(200, 600, 1), 2 * up, up, up // 2, transposed=True),
        Layer("decoder 3-D", 1, middle, narrow, image(8, 16, 3), pick([3, 4]), 2, 1, transposed=True),
    ]
    return [dataclasses.replace(layer, name=_describe(layer)) for layer in layers]


def _describe(layer: Layer) -> str:
    shape = "x".join(map(str, (layer.batch, *layer.size)))
    channels = f"{layer.in_channels}>{layer.out_channels}"
    return f"{layer.name} {shape} {channels} k{layer.kernel} s{layer.stride} g{layer.groups}"


def published_layers() -> list[dict[str, Any]]:
    """The distinct convolutions of 29 architectures from timm and Transformers, with PyTorch's options."""

    def parsed(name: str, text: str) -> Any:
        if name == "network":
            return text
        is_number = name in ("transposed", "inputs", "outputs", "groups")
        return int(text) if is_number else tuple(map(int, text.split("x")))

    with Path(__file__).with_name("published-layers.csv").open(newline="") as file:
        return [{name: parsed(name, text) for name, text in row.items()} for row in csv.DictReader(file)]
