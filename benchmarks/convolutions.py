"""One convolution's forward pass plus both gradients."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from benchmarks import pytorch
from benchmarks.layers import Layer, with_gradients
from benchmarks.table import Table
from benchmarks.timing import Compiled, Timed, check, normal, race
from handgrad import ops

# A GPU's default precision rounds to 10 bits.
TOLERANCE = 1e-4 if jax.default_backend() == "cpu" else 2e-2


def against_rivals(title: str, layers: Sequence[Layer]) -> Table:
    table = Table(title, ["handgrad ms", "PyTorch ms", "lax ms", "handgrad / PyTorch", "handgrad / lax"])
    errors = []
    for layer in layers:
        arrays = _arrays(layer)
        ours, stock = (
            _ours(layer, *arrays),
            _compile(layer.in_lax, *_channels_last(*arrays)),
        )
        expected = _channels_last(*_float64(layer, *arrays)) if pytorch.AVAILABLE else stock()
        errors.append(check(layer.name, ours(), expected, TOLERANCE))
        check(f"{layer.name} in lax", stock(), expected, 10 * TOLERANCE)  # its long sums round more
        rivals = pytorch.in_both_formats(functools.partial(in_pytorch, layer, *arrays))
        times = race({"ours": ours, "lax": stock, **rivals})
        mine, theirs = times["ours"], pytorch.best(times)
        table.add(layer.name, mine, theirs, times["lax"], mine / theirs, mine / times["lax"])
    table.summarise()
    print(f"\nLargest error against {'float64' if pytorch.AVAILABLE else 'lax'}: {max(errors):.1e}")
    return table


def variants(layers: Sequence[Layer]) -> None:
    names = ["default kernel layout", "channels first", "bfloat16"]
    table = Table("Other layouts and types, over channels-last float32", [f"{name} / base" for name in names])
    for layer in layers:
        x, w, dy = arrays = _arrays(layer)
        operator = functools.partial(ops.conv_transpose if layer.transposed else ops.conv, **layer.options)
        last = np.moveaxis(x, 1, -1), w, np.moveaxis(dy, 1, -1)
        functions = {
            "base": _ours(layer, *arrays),
            names[0]: _compile(functools.partial(operator, layout="channels_last"), *last),
            names[1]: _compile(operator, *arrays),
            names[2]: _ours(layer, *(array.astype(jnp.bfloat16) for array in arrays)),
        }
        check(layer.name, _channels_last(*functions[names[1]]()), functions["base"](), TOLERANCE)
        check(layer.name, functions[names[2]](), functions["base"](), 2e-2)
        times = race(functions)
        table.add(layer.name, *(times[name] / times["base"] for name in names))
    table.summarise()


def scaling(layers: Sequence[Layer]) -> None:
    columns = [f"{cost}, 10x {what} / 1x" for what in ("batch", "area") for cost in ("time", "memory")]
    table = Table("Ten times the work (memory is arguments, results and scratch)", columns)
    for layer in layers:
        small = dataclasses.replace(layer, batch=max(layer.batch // 4, 1))
        first, *others = layer.size
        size = (10 * first,) if not others else (5 * first, 2 * others[0], *others[1:])
        cases = (
            small,
            dataclasses.replace(small, batch=10 * small.batch),
            dataclasses.replace(small, size=size),
        )
        arrays = {name: _arrays(case) for name, case in zip(("1x", "batch", "area"), cases)}
        functions = {name: _ours(case, *arrays[name]) for name, case in zip(arrays, cases)}
        memory = {
            name: f.scratch_bytes + 2 * sum(a.nbytes for a in arrays[name]) for name, f in functions.items()
        }
        costs = race(functions), memory
        table.add(layer.name, *(cost[name] / cost["1x"] for name in ("batch", "area") for cost in costs))
    table.summarise()


def per_example(layers: Sequence[Layer]) -> None:
    columns = ["handgrad ms", "PyTorch ms", "lax ms", "handgrad / PyTorch", "handgrad / lax"]
    table = Table("Per-example weight gradients: vmap(grad)", columns)
    for layer in layers:
        arrays = _arrays(layer)

        def compiled(operator: Callable[..., Array], arrays: Any = arrays) -> Compiled:
            gradient = jax.grad(lambda x, w, dy: (operator(x[None], w)[0] * dy).sum(), 1)
            return Compiled(jax.vmap(gradient, (0, None, 0)), *_channels_last(*arrays))

        def rival(last: bool, layer: Layer = layer, arrays: Any = arrays) -> Timed:
            func, operator = pytorch.torch.func, _torch_operator(layer)
            gradient = func.grad(lambda x, w, dy: (operator(x[None], w)[0] * dy).sum(), 1)
            tensors = [pytorch.tensor(array, last).detach() for array in arrays]
            return lambda: func.vmap(gradient, (0, None, 0))(*tensors)

        ours, stock = compiled(layer.in_handgrad), compiled(layer.in_lax)
        check(layer.name, ours(), stock(), TOLERANCE)
        times = race({"ours": ours, "lax": stock, **pytorch.in_both_formats(rival)})
        mine, theirs = times["ours"], pytorch.best(times)
        table.add(layer.name, mine, theirs, times["lax"], mine / theirs, mine / times["lax"])
    table.summarise()


def _arrays(layer: Layer) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """x, w and dy in PyTorch's axis order."""
    x, w, dy = (normal(*shape) for shape in layer.shapes(channels_last=False))
    return x, w, dy[::-1]


def _channels_last(x: Any, w: Any, y: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    return np.moveaxis(x, 1, -1), np.moveaxis(w, (0, 1), (-1, -2)), np.moveaxis(y, 1, -1)


def _compile(operator: Callable[[Array, Array], Array], *arrays: np.ndarray) -> Compiled:
    return Compiled(with_gradients(operator), *arrays)


def _ours(layer: Layer, *arrays: np.ndarray) -> Compiled:
    return _compile(layer.in_handgrad, *_channels_last(*arrays))


def _torch_operator(layer: Layer) -> Callable[..., Any]:
    name = f"conv{'_transpose' * layer.transposed}{len(layer.size)}d"
    return functools.partial(getattr(pytorch.torch.nn.functional, name), **layer.options)


def in_pytorch(layer: Layer, x: Any, w: Any, dy: Any, last: bool, dtype: Any = None) -> Timed:
    x, w, dy = (pytorch.tensor(array, last, dtype) for array in (x, w, dy))

    def run() -> Any:
        y = _torch_operator(layer)(x, w)
        return (*pytorch.torch.autograd.grad(y, (x, w), dy), y)

    return run


def _float64(layer: Layer, *arrays: np.ndarray) -> list[np.ndarray]:
    return [
        result.detach().cpu().numpy() for result in in_pytorch(layer, *arrays, False, pytorch.torch.float64)()
    ]
