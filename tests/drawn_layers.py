"""Convolutions drawn at the sizes that people use, by kinds that between them cross every rule."""

import dataclasses
import math

from every_method import log_uniform

# Multiplications, were the layer dense and its stride filled with zeros, as XLA's own methods make it.
MAX_PRODUCTS = 3e9


@dataclasses.dataclass
class Drawn:
    batch: int
    inputs: int  # of a group
    outputs: int
    size: list
    kernel: list
    stride: list
    dilation: list
    padding: list
    groups: int = 1

    @property
    def options(self):
        return {name: getattr(self, name) for name in ("stride", "padding", "dilation", "groups")}

    @property
    def shapes(self):
        """Of x and w."""
        x = (self.batch, self.groups * self.inputs, *self.size)
        return x, (self.groups * self.outputs, self.inputs, *self.kernel)


# A range is drawn from on a log scale. `in` and `out` are a group's channels, and `both` makes them equal.
# k, s and d are the kernel, the stride and the dilation; as a value, k is the kernel's size.
ANY = "rank=1|2|2|3 batch=1..9 in=1..40 out=1..40 groups=1 size=4..30 k=1..5 s=1 d=1 pad=same|any"
KINDS = {
    "any": "groups=1..4 s=1..3 d=1..3 pad=any",
    "any dense": "s=1..4 d=1..2 pad=any size=1..20",
    "pointwise": "k=1 in=8..300 out=8..300 pad=same",
    "shortcut": "rank=2 k=1 s=2 in=16..128 out=32..256",
    "wide 3x3": "rank=2 k=3 both=96..160 batch=5..9 size=17..24 pad=same",
    "wide 1-D": "rank=1 k=7..15 both=64..128 size=500..1500 d=1..3 pad=same",
    "last stage": "rank=2 k=3 in=128..256 out=128..300 size=3..7 s=1..2",
    "many tiles": "rank=2 k=3 both=17..32 batch=3..7 size=50..90 pad=same",
    "many strided tiles": "rank=2 k=3..4 s=2 in=9..24 out=24..48 batch=3..7 size=60..110",
    "to many channels": "rank=2 k=3 s=2 in=5..16 out=128..200 size=30..50",
    "stem": "rank=2 in=3 out=17..32 k=3..7 s=2 size=60..150",
    "to colour": "rank=2 in=17..64 out=3 k=3..7 size=20..60",
    "patch embedding": "rank=1|2 in=1..8 k=2..8 s=k size=16..70 pad=none|any",
    "one window": "k=2..5 size=k in=8..100 out=8..100 pad=none",
    "tiny images": "rank=2 batch=9..50 k=3..5 s=2 size=2..5",
    "volume": "rank=3 k=3 both=9..24 batch=1..3 size=10..24 s=1..2",
    "long filter": "rank=1 both=1..2 groups=1..3 k=30..150 s=1..8 size=1000..4000",
    "blur": "rank=2 both=1..3 k=5..11 size=30..120 d=1..2",
    "long stride": "rank=1 k=16..40 s=8..20 size=300..1500",
    "wide dilation": "rank=2 k=3 d=10..24 size=9..20 in=17..64 pad=same",
    "stride and dilation": "rank=1|2 k=2..7 s=2..4 d=2..6 size=10..50 in=2..96 out=2..96",
    "causal": "rank=1 groups=1..16 in=2..8 out=2..8 k=2..9 s=1..2 d=1..4 size=20..300 pad=causal",
    "depthwise": "rank=1|2|2 both=1 groups=5..150 k=2..9 s=1..3 d=1..2",
    "strided depthwise": "rank=2 both=1 groups=32..96 k=3..5 s=2 size=14..40",
    "multiplier": "rank=2 in=1 out=2..8 groups=5..32 k=2..3 s=1..2",
    "groups of two": "rank=2 in=2 out=1..4 groups=5..40 k=3",
    "narrow groups": "rank=2 both=3..8 groups=8..64 k=1..3 s=1..2 size=6..20",
    "large batch of groups": "rank=1 both=4 groups=8..12 k=3 batch=21..50 size=2000..3000",
    "wide groups": "rank=1|2 in=9..70 out=9..70 groups=2..13 s=1..2 size=5..16",
}


def draw_layer(rng, kind):
    while True:
        layer = _draw(rng, dict(word.split("=") for word in f"{ANY} {KINDS[kind]}".split()))
        cells = layer.batch * math.prod(n + sum(pair) for n, pair in zip(layer.size, layer.padding))
        if cells * math.prod(layer.shapes[1]) * layer.groups <= MAX_PRODUCTS:
            return layer


def _draw(rng, ranges):
    def one(name):
        value = str(rng.choice(ranges[name].split("|")))
        if ".." in value:
            return log_uniform(rng, *map(int, value.split("..")))
        return int(value) if value.isdigit() else value

    rank, style = one("rank"), one("pad")
    kernel = [one("k") for _ in range(rank)]
    size, stride, dilation = ([k if ranges[n] == "k" else one(n) for k in kernel] for n in ("size", "s", "d"))
    reaches = [d * (k - 1) for k, d in zip(kernel, dilation)]

    def pair(reach):
        drawn = tuple(rng.integers(0, reach + 3, 2).tolist())
        return {"same": (reach // 2, reach - reach // 2), "causal": (reach, 0), "none": (0, 0), "any": drawn}[
            style
        ]

    padding = list(map(pair, reaches))
    size = [max(n, reach + 1 - sum(pair)) for n, reach, pair in zip(size, reaches, padding)]
    channels = [one("both")] * 2 if "both" in ranges else [one("in"), one("out")]
    return Drawn(one("batch"), *channels, size, kernel, stride, dilation, padding, one("groups"))
