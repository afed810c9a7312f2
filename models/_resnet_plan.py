"""The names and shapes of a ResNet's tensors, and the ResNets that given tensors may be."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from ._layers import Plan, Shape, norm_after

# Blocks in each of the four stages. From 50 on they are bottlenecks.
DEPTHS = {
    10: (1, 1, 1, 1),
    18: (2, 2, 2, 2),
    34: (3, 4, 6, 3),
    50: (3, 4, 6, 3),
    101: (3, 4, 23, 3),
    152: (3, 8, 36, 3),
}


@dataclass(frozen=True)
class Architecture:
    stem: Shape  # of its weight
    blocks: Sequence[int]  # in each stage
    outputs: Sequence[int]  # channels of each stage
    hidden: Sequence[int] | None  # channels inside each stage's bottlenecks; basic blocks have none
    groups: int
    classes: int

    @staticmethod
    def standard(depth: int, stem: Shape, groups: int, per_group: int, classes: int) -> "Architecture":
        def doubling(first: int) -> list[int]:
            return [first * 2**stage for stage in range(4)]

        if depth < 50:
            return Architecture(stem, DEPTHS[depth], doubling(stem[0]), None, 1, classes)
        hidden = doubling(groups * per_group)
        return Architecture(stem, DEPTHS[depth], doubling(4 * stem[0]), hidden, groups, classes)

    def plan(self, folded: bool = False, head: bool = True) -> Plan:
        plan = Plan()

        def conv_norm(name: str, *shape: int, scale: float = 1.0) -> None:
            plan.weight(name, shape, bias=shape[0] * folded)
            if not folded:
                plan.norm(norm_after(name), shape[0], scale=scale)

        # With its last scale at 0, a block starts as the identity.
        def basic_block(name: str, inputs: int, outputs: int) -> None:
            conv_norm(f"{name}.conv1", outputs, inputs, 3, 3)
            conv_norm(f"{name}.conv2", outputs, outputs, 3, 3, scale=0.0)

        def bottleneck(name: str, inputs: int, hidden: int, outputs: int) -> None:
            conv_norm(f"{name}.conv1", hidden, inputs, 1, 1)
            conv_norm(f"{name}.conv2", hidden, hidden // self.groups, 3, 3)
            conv_norm(f"{name}.conv3", outputs, hidden, 1, 1, scale=0.0)

        conv_norm("conv1", *self.stem)
        inputs = self.stem[0]
        for name, stage, stride in block_names(self.blocks):
            outputs = self.outputs[stage]
            if self.hidden:
                bottleneck(name, inputs, self.hidden[stage], outputs)
            else:
                basic_block(name, inputs, outputs)
            if inputs != outputs or stride != 1:
                conv_norm(f"{name}.downsample.0", outputs, inputs, 1, 1)
            inputs = outputs
        if head:
            plan.weight("fc", (self.classes, inputs), std=0.01, bias=self.classes)
        return plan


def block_names(blocks: Sequence[int]) -> Iterator[tuple[str, int, int]]:
    """Each block's name, stage and stride. Every stage but the first starts by halving the size."""
    for stage, count in enumerate(blocks):
        for index in range(count):
            yield f"layer{stage + 1}.{index}", stage, 2 if stage > 0 and index == 0 else 1


def likely_architectures(shapes: Mapping[str, Shape], depths: Sequence[int]) -> Iterator[Architecture]:
    """The networks that a file may hold. Any tensor may be wrong, so each size has several sources."""

    def sizes(default: int, axis: int, *names: str) -> list[int]:
        found = [shapes[name][axis] for name in names if len(shapes.get(name, ())) > axis]
        return list(dict.fromkeys(filter(None, [default, *found])))

    stems = itertools.product(sizes(64, 0, "conv1.weight", "bn1.weight"), sizes(3, 1, "conv1.weight"), (7, 3))
    grouped = (shapes.get(f"layer1.{index}.conv2.weight", ()) for index in range(3))
    groupings = {(s[0] // s[1], s[1]) for s in grouped if len(s) == 4 and s[0] >= s[1] > 0} or {(1, 64)}
    heads = sizes(1000, 0, "fc.bias", "fc.weight")
    for depth, (width, channels, k), grouping, classes in itertools.product(depths, stems, groupings, heads):
        yield Architecture.standard(depth, (width, channels, k, k), *grouping, classes)
