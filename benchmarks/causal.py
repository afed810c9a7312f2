"""`causal_conv` with SiLU, as sequence models use it: the forward pass plus every gradient, and decoding."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import pytorch
from benchmarks.table import Table
from benchmarks.timing import Compiled, Timed, check, normal, race
from handgrad import ops


class Size(NamedTuple):
    batch: int
    length: int
    channels: int
    taps: int = 4

    @property
    def work(self) -> int:
        return math.prod(self)

    def shapes(self) -> list[tuple[int, ...]]:
        """Of dy, x, the weight and the bias, with the channels last."""
        return [self[:3], self[:3], (self.channels, 1, self.taps), (self.channels,)]


ON_A_CPU = {
    "8 x 256 tokens, 256 channels": Size(8, 256, 256),
    "2 x 1,024 tokens, 1,536 channels": Size(2, 1024, 1536),
    "2 x 2,048 tokens, 4,096 channels": Size(2, 2048, 4096),
    "2 x 1,024 tokens, 512 channels, k = 31": Size(2, 1024, 512, 31),
}
ON_A_CHIP, DECODING = Size(4, 4096, 4096), Size(32, 1, 4096)
# Ours sums 16-bit numbers in float32. Stock code does so only if it converts them first.
STOCK = {
    f"{'float32' if is_wide else 'bfloat16'} sums{', checkpoint' * recomputes}": (is_wide, recomputes)
    for is_wide, recomputes in itertools.product((True, False), (False, True))
}


def ours(ids: Any, x: Any, weight: Any, bias: Any, layout: str = "NLC") -> Any:
    return ops.causal_conv(x, weight, bias, segment_ids=ids, activation=jax.nn.silu, layout=layout)[0]


def stock(is_wide: bool, recomputes: bool, ids: Any, *arrays: Any) -> Any:
    """Shifted copies of one padded array, which JAX differentiates. No id may come back."""

    def layer(x: Any, weight: Any, bias: Any) -> Any:
        length, taps = x.shape[1], weight.shape[2]
        padded = jnp.pad(x, ((0, 0), (taps - 1, 0), (0, 0)))
        copies = [padded[:, tap : tap + length] for tap in range(taps)]
        if ids is not None:
            earlier = jnp.pad(ids, ((0, 0), (taps - 1, 0)))
            masks = [(earlier[:, tap : tap + length] == ids)[..., None] for tap in range(taps)]
            copies = [jnp.where(mask, copy, 0) for mask, copy in zip(masks, copies)]
        return jax.nn.silu(sum(copy * weight[:, 0, tap] for tap, copy in enumerate(copies)) + bias)

    def typed(*arrays: Any) -> Any:
        return layer(*(a.astype("float32") if is_wide else a for a in arrays)).astype(arrays[0].dtype)

    return (jax.checkpoint(typed) if recomputes else typed)(*arrays)


def _step(function: Callable[..., Any], ids: Any, dy: Any, *arrays: Any) -> Any:
    y, pullback = jax.vjp(functools.partial(function, ids), *arrays)
    return y, *pullback(dy)


def _operands(size: Size, dtype: str = "float32", is_packed: bool = False) -> list[Any]:
    ids = (np.random.default_rng(0).random(size[:2]) < 0.004).cumsum(1, np.int32) if is_packed else None
    dy, *arrays = (normal(*shape).astype(jnp.dtype(dtype)) for shape in size.shapes())
    return [ids, np.flip(dy), *arrays]


def _larger(size: Size) -> dict[str, Size]:
    return {"ten times the length": size._replace(length=10 * size.length), "k = 31": size._replace(taps=31)}


def against_rivals() -> None:
    """Times on this machine, in float32."""
    columns = ["channels last ms", "channels first ms", "PyTorch ms", "stock JAX ms"]
    columns += ["last / PyTorch", "first / PyTorch", "last / stock JAX"]
    table = Table("causal_conv with SiLU, unpacked: forward plus every gradient", columns)
    for name, size in ON_A_CPU.items():
        _, dy, x, *parameters = arrays = _operands(size)
        first = functools.partial(_step, functools.partial(ours, layout="NCL"))
        programs: dict[str, Timed] = {
            "last": Compiled(functools.partial(_step, ours), *arrays),
            "first": Compiled(first, None, dy.mT, x.mT, *parameters),
        }
        for recomputes in (False, True):
            rival = functools.partial(_step, functools.partial(stock, True, recomputes))
            programs[f"stock {recomputes}"] = Compiled(rival, *arrays)
        y, dx, *others = programs["first"]()
        check(name, [programs["last"](), (y.mT, dx.mT, *others)], [programs["stock False"]()] * 2)
        times = race(programs | pytorch.in_both_formats(functools.partial(_in_pytorch, arrays[1:])))
        last, first, theirs = times["last"], times["first"], pytorch.best(times)
        rival = min(times["stock False"], times["stock True"])
        table.add(name, last, first, theirs, rival, last / theirs, first / theirs, last / rival)
    table.summarise()


def growth() -> None:
    """Both sizes are too large for the cache, and get their memory in the same way."""
    table, size = Table("causal_conv on more work", ["work", "time", "scratch"]), Size(2, 1024, 4608)
    for is_packed, (name, larger) in itertools.product((False, True), _larger(size).items()):
        step = functools.partial(_step, ours)
        small, large = (Compiled(step, *_operands(each, is_packed=is_packed)) for each in (size, larger))
        times = race({"small": small, "large": large}, 3)
        ratios = times["large"] / times["small"], large.scratch_bytes / small.scratch_bytes
        table.add(name + ", packed" * is_packed, larger.work / size.work, *ratios)


def _in_pytorch(arrays: list[np.ndarray], last: bool) -> Timed:
    """Only a 2-D convolution can keep its channels last."""
    dy, x, weight, bias = arrays
    dy, x, weight = (pytorch.tensor(a[:, :, None] if last else a, last) for a in (dy.mT, x.mT, weight))
    leaves, functional, history = (
        (x, weight, pytorch.tensor(bias)),
        pytorch.torch.nn.functional,
        weight.shape[-1] - 1,
    )
    conv, padding = (functional.conv2d, (0, history)) if last else (functional.conv1d, history)

    def run() -> Any:
        y = functional.silu(conv(*leaves, padding=padding, groups=len(bias))[..., : x.shape[-1]])
        return y, pytorch.torch.autograd.grad(y, leaves, dy)

    return run


CHIP_TITLE = "causal_conv with SiLU, packed, in bfloat16: forward plus every gradient"
CHIP_COLUMNS = ["handgrad ms", *(f"handgrad / stock, {name}" for name in STOCK)]


def chip_rows(small: bool) -> Iterator[tuple[str, Callable[[], list[float]]]]:
    """For `benchmarks.chip`."""

    def figures(size: Size) -> list[float]:
        ways = {"ours": ours} | {name: functools.partial(stock, *flags) for name, flags in STOCK.items()}
        arrays = jax.device_put(_operands(size, "bfloat16", is_packed=True))
        programs = {name: Compiled(functools.partial(_step, way), *arrays) for name, way in ways.items()}
        check("causal_conv", programs["ours"](), programs["float32 sums"](), 2e-2)
        times = race(programs)
        return [times["ours"], *(times["ours"] / times[name] for name in STOCK)]

    size = Size(2, 32, 8) if small else ON_A_CHIP
    yield f"{size.batch} x {size.length} tokens, {size.channels} channels", functools.partial(figures, size)


# The rest compiles and does not run. Its `counts` is `compiled.chips.counts_for`, given a chip.


def _counts_of_step(counts: Callable[..., Any], function: Callable[..., Any], size: Size = ON_A_CHIP) -> Any:
    types = [jax.ShapeDtypeStruct(shape, "bfloat16") for shape in size.shapes()]
    return counts(functools.partial(_step, function), jax.ShapeDtypeStruct(size[:2], "int32"), *types)


def _counts_of_decoding(counts: Callable[..., Any]) -> list[Any]:
    """Ours and the stock form's."""

    def by_window(x: Any, weight: Any, bias: Any, state: Any) -> Any:
        window = jnp.concatenate([state, x], 1)
        return jax.nn.silu((window * weight[:, 0].T).sum(1, keepdims=True) + bias), window[:, 1:]

    shapes = *DECODING.shapes()[1:], DECODING._replace(length=DECODING.taps - 1)[:3]
    ways = functools.partial(ops.causal_conv, activation=jax.nn.silu, layout="NLC"), by_window
    return [counts(way, *(jax.ShapeDtypeStruct(shape, "bfloat16") for shape in shapes)) for way in ways]


_MEGABYTES_OF_X = 2 * math.prod(ON_A_CHIP[:3]) / 1e6


def compiled_table(counts: Callable[..., Any]) -> None:
    table = Table(CHIP_TITLE, ["bytes, in sizes of x", "scratch, likewise", "modelled time", "kernels"])
    ways = {"handgrad": ours} | {f"stock, {name}": functools.partial(stock, *f) for name, f in STOCK.items()}
    for name, way in ways.items():
        found = _counts_of_step(counts, way)
        sizes = found.megabytes / _MEGABYTES_OF_X, found.scratch_megabytes / _MEGABYTES_OF_X
        table.add(name, *sizes, found.time, str(found.kernels))


def guards(counts: Callable[..., Any]) -> Iterator[tuple[str, float, float]]:
    """For an H100: a name, a figure and its limit. The rivals sum in float32, as we do."""
    found = _counts_of_step(counts, ours)
    rivals = [_counts_of_step(counts, functools.partial(stock, True, each)) for each in (False, True)]
    time, scratch = (min(getattr(r, name) for r in rivals) for name in ("microseconds", "scratch_megabytes"))
    yield "causal_conv, bytes in sizes of x", found.megabytes / _MEGABYTES_OF_X, 12.5
    yield "causal_conv, time over stock's", found.microseconds / time, 0.8
    yield "causal_conv, scratch over stock's", found.scratch_megabytes / scratch, 0.75
    yield "causal_conv, share of bytes in narrow loads", found.narrow_megabytes / found.megabytes, 0.25
    decoding, rival = _counts_of_decoding(counts)
    yield "causal_conv decoding, kernels", decoding.kernels, rival.kernels
    yield "causal_conv, loops and branches", sum(c.loops + c.branches for c in (found, decoding)), 0
    for name, size in _larger(ON_A_CHIP).items():
        large, work = _counts_of_step(counts, ours, size), size.work / ON_A_CHIP.work
        yield f"causal_conv, {name}, growth in time", large.microseconds / found.microseconds, work
        of_x = _MEGABYTES_OF_X * size.length / ON_A_CHIP.length
        yield f"causal_conv, {name}, scratch in sizes of x", large.scratch_megabytes / of_x, 1.25
