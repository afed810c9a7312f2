"""Reads a compiled program's text, and counts what it would do."""

import dataclasses
import math
import re
from collections.abc import Iterator

# These run nothing.
_FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier", "after-all"}
_COLLECTIVE = re.compile(r"(all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)(-start)?$")
_INSTRUCTION = re.compile(r"\s*(?:ROOT )?%(\S+) = (.*?) ([a-z][a-z-]*)\((.*?)\)(?:,|$)(.*)")
_ARRAY = re.compile(r"\b(pred|[a-z]+?(\d+)\w*)\[([\d,]*)\]")


@dataclasses.dataclass
class Counts:
    megabytes: float = 0  # of every kernel's operands and results
    kernels: int = 0
    cudnn_calls: int = 0
    megacycles: float = 0  # the TPU compiler's estimate
    scratch_megabytes: float = 0
    collectives: int = 0
    zero_fills: int = 0  # kernels that put zeros between an array's cells
    loops: int = 0
    branches: int = 0


@dataclasses.dataclass
class Instruction:
    name: str
    result: str
    operation: str
    operands: list[str]
    attributes: str


def count(text: str, scratch_bytes: int) -> Counts:
    counts, computations = Counts(scratch_megabytes=scratch_bytes / 1e6), parse(text)
    for instruction, size in executed(computations):
        operation = instruction.operation
        counts.loops += operation == "while"
        counts.branches += operation == "conditional"
        counts.collectives += bool(_COLLECTIVE.match(operation))
        counts.cudnn_calls += "__cudnn" in instruction.attributes
        if cycles := re.search(r'"estimated_cycles":"(\d+)"', instruction.attributes):
            counts.megacycles += int(cycles[1]) / 1e6
        if operation != "conditional" and not operation.endswith("-done"):
            counts.kernels += 1
            counts.megabytes += size / 1e6
        fused = re.search(r"calls=%([\w.-]+)", instruction.attributes)
        counts.zero_fills += any(map(_fills_zeros, computations[fused[1]] if fused else [instruction]))
    return counts


def parse(text: str) -> dict[str, list[Instruction]]:
    """The instructions of each computation. The main one is called ENTRY."""
    computations: dict[str, list[Instruction]] = {}
    for line in text.splitlines():
        if header := re.match(r"(ENTRY )?%(\S+) .*\{$", line):
            body = computations["ENTRY" if header[1] else header[2]] = []
        elif found := _INSTRUCTION.match(line):
            name, result, operation, operands, attributes = found.groups()
            body.append(Instruction(name, result, operation, re.findall(r"%([\w.-]+)", operands), attributes))
    return computations


def executed(
    computations: dict[str, list[Instruction]], name: str = "ENTRY"
) -> Iterator[tuple[Instruction, int]]:
    """Each instruction that runs, with its bytes. A branch takes its true side, which is ordinary data's."""
    results = {instruction.name: instruction.result for instruction in computations[name]}
    for instruction in computations[name]:
        if instruction.operation in _FREE:
            continue
        result = instruction.result
        if instruction.operation == "custom-call":
            result = re.sub(r"[su]8\[\d+\]", "", result)  # a library's workspace
        yield instruction, _bytes(result) + sum(_bytes(results[o]) for o in set(instruction.operands))
        inner = r"(?:branch_computations=\{[^}]*|true_computation=|body=)%([\w.-]+)"
        if called := re.search(inner, instruction.attributes):
            yield from executed(computations, called[1])


def _bytes(types: str) -> int:
    arrays = _ARRAY.findall(types)
    return sum(
        int(bits or 8) // 8 * math.prod(map(int, re.findall(r"\d+", size))) for _, bits, size in arrays
    )


def _fills_zeros(instruction: Instruction) -> bool:
    return instruction.operation == "pad" and bool(
        re.search(r"padding=\S*\d_-?\d+_[1-9]", instruction.attributes)
    )
