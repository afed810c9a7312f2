"""Batch norm and cross-entropy: the forward pass plus all gradients."""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import optax

from benchmarks import pytorch
from benchmarks.table import Table
from benchmarks.timing import Compiled, Timed, check, normal, race
from handgrad import ops

NORM_SHAPES = [
    (32, 56, 56, 64),
    (8, 56, 56, 64),
    (16, 14, 14, 256),
    (64, 28, 28, 16),
    (8, 8, 8, 32),
    (256, 512),
]
LOSS_SHAPES = [(16, 512, 512), (256, 1000), (128,)]


def against_rivals() -> None:
    columns = [
        "handgrad ms",
        "PyTorch ms",
        "Flax or optax ms",
        "handgrad / PyTorch",
        "handgrad / Flax or optax",
    ]
    table = Table("Batch norm and cross-entropy", columns)

    def add(name: str, ours: Compiled, stock: Compiled, rival: Callable[[bool], Timed]) -> None:
        check(name, ours(), stock(), 1e-3)
        times = race({"ours": ours, "stock": stock, **pytorch.in_both_formats(rival)})
        mine, theirs = times["ours"], pytorch.best(times)
        table.add(name, mine, theirs, times["stock"], mine / theirs, mine / times["stock"])

    for shape in NORM_SHAPES:
        arrays = normal(*shape), normal(shape[-1]), normal(shape[-1])[::-1], normal(*shape)[::-1]
        compiled = (Compiled(functools.partial(_with_gradients, f), *arrays) for f in (_our_norm, _flax_norm))
        add(f"batch norm {shape}", *compiled, functools.partial(_torch_norm, *arrays))
    for shape in LOSS_SHAPES:
        pair = 3 * normal(*shape), (normal(*shape)[::-1] > 0).astype(np.float32)
        losses = (
            ops.binary_cross_entropy_with_logits,
            lambda *a: optax.sigmoid_binary_cross_entropy(*a).mean(),
        )
        compiled = (Compiled(jax.value_and_grad(loss), *pair) for loss in losses)
        add(f"cross-entropy {shape}", *compiled, functools.partial(_torch_loss, *pair))
    table.summarise()


def _with_gradients(norm: Callable[..., Any], x: Any, scale: Any, bias: Any, dy: Any) -> Any:
    y, pullback, stats = jax.vjp(norm, x, scale, bias, has_aux=True)
    return y, stats, pullback(dy)


def _our_norm(x: Any, scale: Any, bias: Any) -> Any:
    return ops.batch_norm(
        x, scale, bias, ops.BatchNormStats.init(len(bias)), training=True, layout="channels_last"
    )


def _flax_norm(x: Any, scale: Any, bias: Any) -> Any:
    variables = {
        "params": {"scale": scale, "bias": bias},
        "batch_stats": ops.BatchNormStats.init(len(bias))._asdict(),
    }
    return nn.BatchNorm(use_running_average=False, momentum=0.9).apply(variables, x, mutable="batch_stats")


def _torch_norm(x: Any, scale: Any, bias: Any, dy: Any, last: bool) -> Timed:
    x, dy = (pytorch.tensor(np.moveaxis(array, -1, 1), last) for array in (x, dy))
    scale, bias, mean, var = map(pytorch.tensor, (scale, bias, 0 * bias, 0 * bias + 1))
    torch, mean, var = pytorch.torch, mean.detach(), var.detach()
    return lambda: torch.autograd.grad(
        torch.nn.functional.batch_norm(x, mean, var, scale, bias, True), (x, scale, bias), dy
    )


def _torch_loss(logits: Any, target: Any, _: bool) -> Timed:
    torch, logits, target = pytorch.torch, pytorch.tensor(logits), pytorch.tensor(target).detach()
    return lambda: torch.autograd.grad(
        torch.nn.functional.binary_cross_entropy_with_logits(logits, target), logits
    )
