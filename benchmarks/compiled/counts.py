"""Reads a compiled program's text, and counts what it would do."""

import dataclasses
import math
import re
import statistics
from collections.abc import Iterator, Mapping

# These run nothing.
_FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier", "after-all"}
_COLLECTIVE = re.compile(r"(all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)(-start)?$")
_INSTRUCTION = re.compile(r"\s*(?:ROOT )?%(\S+) = (.*?) ([a-z][a-z-]*)\((.*?)\)(?:,|$)(.*)")
_ARRAY = re.compile(r"\b(pred|[a-z]+?(\d+)\w*)\[([\d,]*)\]")
# An H100's rates, per microsecond. In float32, its products run at half that of 16 bits.
_OPERATIONS, _BYTES, _LAUNCH_MICROSECONDS = 790e6, 3e6, 2


@dataclasses.dataclass
class Counts:
    megabytes: float = 0  # of every kernel's operands and results
    microseconds: float = 0  # a GPU's, by `_microseconds`
    narrow_megabytes: float = 0  # of the kernels that load under four bytes at a time
    looped_megabytes: float = 0  # of one step of each loop
    kernels: int = 0
    cudnn_calls: int = 0
    megacycles: float = 0  # the TPU compiler's estimate
    scratch_megabytes: float = 0
    collectives: int = 0
    zero_fills: int = 0  # kernels that put zeros between an array's cells
    loops: int = 0
    branches: int = 0

    @property
    def time(self) -> float:
        """In the unit that the chip's compiler estimates."""
        return self.megacycles or self.microseconds


@dataclasses.dataclass
class Instruction:
    name: str
    result: str
    operation: str
    operands: list[str]
    attributes: str


def count(text: str, scratch_bytes: int, load_widths: Mapping[str, float]) -> Counts:
    counts, computations = Counts(scratch_megabytes=scratch_bytes / 1e6), parse(text)
    types = {each.name: each.result for body in computations.values() for each in body}
    for instruction, size in executed(computations):
        operation, fused = instruction.operation, re.search(r"calls=%([\w.-]+)", instruction.attributes)
        body = computations[fused[1]] if fused else [instruction]
        counts.loops += operation == "while"
        if loop := re.search(r"body=%([\w.-]+)", instruction.attributes):
            counts.looped_megabytes += sum(size for _, size in executed(computations, loop[1])) / 1e6
        counts.branches += operation == "conditional"
        counts.collectives += bool(_COLLECTIVE.match(operation))
        is_cudnn = any(re.search("__cudnn|convolution_kind", each.attributes) for each in body)
        counts.cudnn_calls += is_cudnn
        if cycles := re.search(r'"estimated_cycles":"(\d+)"', instruction.attributes):
            counts.megacycles += int(cycles[1]) / 1e6
        if operation != "conditional" and not operation.endswith("-done"):
            counts.kernels += 1
            counts.megabytes += size / 1e6
            counts.microseconds += _microseconds(instruction, size, body, types)
            is_narrow = not is_cudnn and load_widths.get(re.sub(r"\W", "_", instruction.name), 4) < 4
            counts.narrow_megabytes += size / 1e6 * is_narrow
        counts.zero_fills += any(map(_fills_zeros, body))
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


def load_widths(ptx: str) -> dict[str, float]:
    """For each kernel, the mean bytes of its instructions that load from memory."""
    widths = {}
    for name, code in re.findall(r"\.entry (\w+)(.*?)(?=\.entry |\Z)", ptx, re.DOTALL):
        if loads := re.findall(r"ld\.global[\w.:]*?(?:\.v(\d))?\.[a-z](\d+)\s", code):
            widths[name] = statistics.fmean(int(lanes or 1) * int(bits) / 8 for lanes, bits in loads)
    return widths


def _microseconds(kernel: Instruction, size: int, body: list[Instruction], types: Mapping[str, str]) -> float:
    """XLA's estimate. It has none of use for products, which take their arithmetic's time or their bytes'."""
    arithmetic = sum(_arithmetic_microseconds(each, types) for each in body)
    modelled = re.search(r'"exec_time_us":([\d.e+-]+)', kernel.attributes)
    return _LAUNCH_MICROSECONDS + (
        float(modelled[1]) if modelled and not arithmetic else max(arithmetic, size / _BYTES)
    )


def _arithmetic_microseconds(instruction: Instruction, types: Mapping[str, str]) -> float:
    attributes, is_call = instruction.attributes, instruction.operation == "custom-call"
    if not (
        instruction.operation in ("dot", "convolution")
        or (is_call and re.search("__cublas|__cudnn", attributes))
    ):
        return 0
    arrays = [
        _ARRAY.findall(each)[0]
        for each in (*(types[name] for name in instruction.operands[:2]), instruction.result)
    ]
    lhs, rhs, result = ([int(n) for n in re.findall(r"\d+", size)] for _, _, size in arrays)
    if labels := re.search(r"dim_labels=(\w+)_\w+->.*kind=dgrad", attributes):  # it skips the inserted zeros
        products = math.prod(lhs) * math.prod(rhs) / lhs[labels[1].index("f")]
    elif labels := re.search(r"dim_labels=\w+_(\w+)->", attributes):
        w, y = (
            (result, rhs)
            if "BackwardFilter" in attributes
            else (rhs, lhs if "BackwardInput" in attributes else result)
        )
        products = math.prod(y) * math.prod(w) / w[labels[1].index("o")]
    else:
        summed = re.search(r"lhs_contracting_dim\w*\W+?[{\[]([^}\]]*)", attributes)
        products = math.prod(result) * math.prod(lhs[int(axis)] for axis in re.findall(r"\d+", summed[1]))
    return 2 * products * int(arrays[0][1]) / 16 / _OPERATIONS


def _bytes(types: str) -> int:
    arrays = _ARRAY.findall(types)
    return sum(
        int(bits or 8) // 8 * math.prod(map(int, re.findall(r"\d+", size))) for _, bits, size in arrays
    )


def _fills_zeros(instruction: Instruction) -> bool:
    return instruction.operation == "pad" and bool(
        re.search(r"padding=\S*\d_-?\d+_[1-9]", instruction.attributes)
    )
