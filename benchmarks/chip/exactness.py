"""Rows of errors: each operator's values and gradients on this device, against NumPy in float64."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import reference
from benchmarks.timing import check
from handgrad import ops
from handgrad.ops._core.choice import Choice, use

TITLE = "Largest error in the value and the gradients, over the float64 reference's largest value"
COLUMNS = ["float32 at the highest precision", "float32 by default", "bfloat16", "methods"]
# By default, a GPU multiplies float32 in 11 bits and a TPU in 8.
TOLERANCES = {("float32", "highest"): 1e-4, ("float32", None): 3e-2, ("bfloat16", None): 3e-2}


class Case(NamedTuple):
    operator: Callable[..., Any]
    expected: Callable[..., Any]  # (*arrays, dy) -> the value, then each array's gradient
    shapes: list[tuple[int, ...]]
    mean: float = 0  # of the first array in float32
    distinct: bool = False  # the cells of each channel, since a TPU may settle a tie otherwise


_WITH_OTHER_METHODS = "conv, depthwise", "conv, strided and dilated", "conv, grouped", "resize, linear"
Rows = Iterator[tuple[str, Callable[[], list[str]]]]


def defaults(_: bool) -> Rows:
    """With the methods that the rules give: each operator's first case, and those that get other methods."""
    cases = _cases()
    chosen = {*{name.partition(",")[0]: name for name in reversed(cases)}.values(), *_WITH_OTHER_METHODS}
    for name in sorted(chosen, key=list(cases).index):
        yield name, functools.partial(_errors, name, cases[name], False)


def every_method(small: bool) -> Rows:
    for name, case in list(_cases().items())[: 1 if small else None]:
        yield name, functools.partial(_errors, name, case, True)


def _cases() -> dict[str, Case]:
    """Those first whose methods differ most from stock JAX."""
    families = _norms, _images, _convolutions, _sequences, _warps, _detection, _losses
    return {name: case for family in families for name, case in family()}


def _errors(name: str, case: Case, is_each_method: bool) -> list[str]:
    """The three precisions are one program, since compiling takes the time."""
    random = np.random.default_rng(0)

    def draw(dtype: str) -> list[Any]:
        first, *others = (random.standard_normal(shape) for shape in case.shapes)
        if case.distinct:  # small integers are exact in bfloat16
            first = first.reshape(*first.shape[:2], -1).argsort().reshape(first.shape)
        arrays = [a.astype(jnp.dtype(dtype)) for a in (first + case.mean * (dtype == "float32"), *others)]
        return [
            *arrays,
            random.standard_normal(jax.eval_shape(case.operator, *arrays).shape).astype(arrays[0].dtype),
        ]

    def run(precision: str | None, *arrays: Any) -> Any:
        with jax.default_matmul_precision(precision):
            y, pullback = jax.vjp(case.operator, *arrays[:-1])
            return y, *pullback(arrays[-1].astype(y.dtype))

    @jax.jit
    def run_all(drawn: dict[str, list[Any]]) -> list[Any]:
        return [run(precision, *drawn[dtype]) for dtype, precision in TOLERANCES]

    def errors(forced: str | None) -> list[float]:
        with use(Choice(forced=forced)):
            found = zip(run_all(drawn), TOLERANCES.items())
        label = f"{name} by {forced or 'auto'}"
        return [check(f"{label} in {way}", each, expected[way[0]], limit) for each, (way, limit) in found]

    drawn = {dtype: draw(dtype) for dtype in ("float32", "bfloat16")}
    expected = {dtype: case.expected(*(a.astype(float) for a in arrays)) for dtype, arrays in drawn.items()}
    rows = ops.explain(run_all, drawn).rows
    ran = sorted({name for row in rows for name in (row.candidates if is_each_method else row.chain)})
    largest = np.max([errors(forced) for forced in [None, *(ran if is_each_method else [])]], axis=0)
    return [*(f"{each:.0e}" for each in largest), ", ".join(ran)]


def _options(
    rank: int, stride: int = 1, padding: int = 1, dilation: int = 1, groups: int = 1
) -> dict[str, Any]:
    per_axis = {"stride": stride, "padding": (padding, padding), "dilation": dilation}
    return {name: [value] * rank for name, value in per_axis.items()} | {"groups": groups}


def _convolutions() -> Iterator[tuple[str, Case]]:
    """Between them, they are claimed by every method that a GPU or a TPU has."""
    x = (2, 16, 9, 8)
    layers = {
        "strided": (x, (8, 16, 3, 3), _options(2, stride=2)),
        "strided and dilated": (x, (8, 16, 3, 2), _options(2, stride=2, dilation=2)),
        "strided and dilated, with no common factor": (x, (8, 16, 3, 2), _options(2, stride=3, dilation=2)),
        "depthwise": (x, (16, 1, 3, 3), _options(2, stride=2, groups=16)),
        "grouped": (x, (16, 4, 4, 4), _options(2, stride=2, groups=4)),
        "pointwise": (x, (8, 16, 1, 1), _options(2, padding=0)),
        "patches": (x, (8, 16, 2, 2), _options(2, stride=2, padding=0)),
        "tiny images": ((12, 16, 3, 4), (8, 16, 4, 4), _options(2, stride=2)),
        "widely dilated": (x, (8, 16, 3, 3), _options(2, padding=6, dilation=6)),
        "depthwise 1-D": ((2, 16, 40), (16, 1, 5), _options(1, padding=2, groups=16)),
        "3-D": ((2, 8, 5, 6, 4), (8, 8, 3, 3, 3), _options(3)),
    }
    for name, (x_shape, w_shape, options) in layers.items():

        def expected(x: Any, w: Any, dy: Any, options: Any = options) -> Any:
            return reference.conv(x, w, **options), *reference.conv_grads(x, w, dy, **options)

        yield f"conv, {name}", Case(functools.partial(ops.conv, **options), expected, [x_shape, w_shape])

    options, w, y = _options(2, stride=2), (8, 16, 3, 3), (2, 8, 5, 4)

    def of_transposed(y: Any, w: Any, x: Any) -> Any:
        dx, dw = reference.conv_grads(x, w, y, **options)
        return dx, reference.conv(x, w, **options), dw

    def of_weight_grad(x: Any, y: Any, w: Any) -> Any:
        dx, dw = reference.conv_grads(x, w, y, **options)
        return dw, dx, reference.conv(x, w, **options)

    def of_conv(x: Any, w: Any, y: Any) -> Any:
        return reference.conv(x, w, **options), *reference.conv_grads(x, w, y, **options)

    transposed = functools.partial(ops.conv_transpose, output_size=x[2:], **options)
    yield "conv_transpose", Case(transposed, of_transposed, [y, w])
    weight_grad = functools.partial(ops.conv_weight_grad, kernel_size=3, **options)
    yield "conv_weight_grad", Case(weight_grad, of_weight_grad, [x, y])
    in_lax = {"window_strides": options["stride"], "padding": options["padding"]}
    yield "conv_general_dilated", Case(functools.partial(ops.conv_general_dilated, **in_lax), of_conv, [x, w])
    accelerated = ops.accelerate(functools.partial(jax.lax.conv_general_dilated, **in_lax))
    yield "accelerate", Case(accelerated, of_conv, [x, w])


def _sequences() -> Iterator[tuple[str, Case]]:
    shapes, ids = [(2, 8, 48), (8, 1, 4), (8,), (2, 8, 3)], np.arange(96).reshape(2, 48) // 7 % 2

    def operator(x: Any, w: Any, bias: Any, state: Any, **options: Any) -> Any:
        return ops.causal_conv(x.mT, w, bias, state.mT, activation=jax.nn.silu, layout="NLC", **options)[0].mT

    def expected(*arrays: Any, **options: Any) -> Any:
        y, _, *gradients = reference.causal_conv(*arrays, np.zeros(shapes[3]), silu=True, **options)
        return y, *gradients

    for name, options in {"packed": {"segment_ids": ids, "lengths": [48, 30]}, "one document": {}}.items():
        functions = (functools.partial(function, **options) for function in (operator, expected))
        yield f"causal_conv, {name}", Case(*functions, shapes)


def _norms() -> Iterator[tuple[str, Case]]:
    shapes, mask, pointwise = (
        [(4, 8, 10, 12), (8,), (8,)],
        np.array([0, 1, 1, 1], bool),
        _options(2, padding=0),
    )

    def of_norm(x: Any, scale: Any, bias: Any, dy: Any, mask: Any = True) -> Any:
        y, _, gradients = reference.batch_norm(x, scale, bias, dy, mask)
        return y, *gradients

    def synced(x: Any, scale: Any, bias: Any) -> Any:
        def one(x: Any, real: Any) -> Any:
            return ops.sync_batch_norm(x[None], scale, bias, axis_name="d", training=True, mask=real[None])[
                0
            ][0]

        return jax.vmap(one, axis_name="d")(x, mask)

    def of_fused(x: Any, w: Any, scale: Any, bias: Any, dy: Any) -> Any:
        y, dz, *others = of_norm(reference.conv(x, w, **pointwise), scale, bias, dy)
        return y, *reference.conv_grads(x, w, dz, **pointwise), *others

    def folded(w: Any, scale: Any) -> Any:
        return ops.fold_batch_norm(
            w, None, scale, None, ops.BatchNormStats(np.ones(8), np.full(8, 4.0)), eps=0
        )[0]

    def of_folded(w: Any, scale: Any, dw: Any) -> Any:
        return w * scale[:, None, None] / 2, dw * scale[:, None, None] / 2, (w * dw).sum((1, 2)) / 2

    for name, mean in (("batch_norm, mean 1e4", 1e4), ("batch_norm, mean 0", 0)):
        yield name, Case(lambda *a: ops.batch_norm(*a, training=True)[0], of_norm, shapes, mean)
    masked = functools.partial(of_norm, mask=mask[:, None, None, None])
    yield "sync_batch_norm, masked, mean 1e4", Case(synced, masked, shapes, 1e4)
    fused_shapes = [shapes[0], (32, 8, 1, 1), (32,), (32,)]
    yield (
        "conv_batch_norm",
        Case(lambda *a: ops.conv_batch_norm(*a, training=True)[0], of_fused, fused_shapes, 3),
    )
    yield "fold_batch_norm", Case(folded, of_folded, [(8, 4, 3), (8,)])


def _losses() -> Iterator[tuple[str, Case]]:
    target = np.linspace(0, 1, 100, dtype=np.float32)

    def expected(z: Any, dy: Any) -> Any:
        p = 1 / (1 + np.exp(-z))
        return reference.cross_entropy(p, target), dy * (p - target)

    def from_probabilities(z: Any) -> Any:
        return ops.binary_cross_entropy(jax.nn.sigmoid(z.astype("float32")), target, reduction="none")

    from_logits = functools.partial(ops.binary_cross_entropy_with_logits, target=target, reduction="none")
    yield "binary_cross_entropy_with_logits", Case(from_logits, expected, [(100,)])
    yield "binary_cross_entropy", Case(from_probabilities, expected, [(100,)])


def _images() -> Iterator[tuple[str, Case]]:
    size = (11, 14)
    shape = (2, 8, *size)

    def of_pool(kind: str, windows: list[Any]) -> Callable[..., Any]:
        return lambda x, dy: reference.pool(x, dy, windows, kind)

    sliding = [reference.sliding_cells(n, 3, 2, (1, 1)) for n in size]
    adaptive = [reference.adaptive_cells(n, 4) for n in size]
    for kind, pool, adaptive_pool in (
        ("max", ops.max_pool, ops.adaptive_max_pool),
        ("avg", ops.avg_pool, ops.adaptive_avg_pool),
    ):
        operator = functools.partial(pool, window=3, stride=2, padding=1)
        yield pool.__name__, Case(operator, of_pool(kind, sliding), [shape], distinct=True)
        operator = functools.partial(adaptive_pool, output_size=4)
        yield adaptive_pool.__name__, Case(operator, of_pool(kind, adaptive), [shape], distinct=True)

    def of_resize(method: str, x: Any, dy: Any) -> Any:
        rows, columns = (reference.resize_matrix(n, 24, method) for n in size)
        return rows @ x @ columns.T, rows.T @ dy @ columns

    for method in ("nearest", "linear", "cubic"):
        operator = functools.partial(ops.resize, size=24, method=method)
        yield f"resize, {method}", Case(operator, functools.partial(of_resize, method), [shape])

    def of_groups(groups: int, x: Any, scale: Any, bias: Any, dy: Any) -> Any:
        return reference.group_norm(x, groups, scale, bias, dy)

    shapes = [shape, (8,), (8,)]
    yield (
        "group_norm",
        Case(lambda x, *a: ops.group_norm(x, 4, *a), functools.partial(of_groups, 4), shapes, 1e4),
    )
    yield "instance_norm", Case(ops.instance_norm, functools.partial(of_groups, 8), shapes, 1e4)


def _warps() -> Iterator[tuple[str, Case]]:
    shape, options = (2, 8, 11, 14), {"stride": [2, 1], "padding": [(1, 1)] * 2, "dilation": [1, 2]}
    for method in ("linear", "cubic"):
        operator, expected = (
            functools.partial(f, method=method) for f in (ops.grid_sample, reference.grid_sample)
        )
        yield f"grid_sample, {method}", Case(operator, expected, [shape, (2, 9, 7, 2)])
    operator, expected = (
        functools.partial(f, window=(3, 3), **options) for f in (ops.unfold, reference.unfold)
    )
    yield "unfold and its gradient", Case(operator, expected, [shape])
    indices = np.random.default_rng(0).integers(100, size=shape, dtype=np.int32)
    operator = functools.partial(ops.max_unpool, indices=indices, output_size=10)
    yield "max_unpool", Case(operator, lambda y, dx: reference.max_unpool(y, indices, dx), [shape])


def _detection() -> Iterator[tuple[str, Case]]:
    shape = (2, 8, 11, 14)
    for ratio in (2, None):
        options = {"aligned": False, "sampling_ratio": ratio, "spatial_scale": 8}
        operator = functools.partial(ops.roi_align, output_size=3, **options)
        expected = functools.partial(reference.roi_align, **options)
        yield f"roi_align, ratio {ratio}", Case(operator, expected, [shape, (2, 20, 4)])

    def deformed(*arrays: Any) -> Any:
        return ops.deform_conv(*arrays[:4], mask=arrays[4], **_options(2))

    shapes = [shape, (2, 36, 11, 14), (4, 8, 3, 3), (4,), (2, 18, 11, 14)]
    yield "deform_conv", Case(deformed, functools.partial(reference.deform_conv, **_options(2)), shapes)

    def attended(points: Any, weights: Any, *values: Any) -> Any:
        return ops.deformable_attention(values, points, weights)

    shapes = [(2, 30, 2, 2, 4, 2), (2, 30, 2, 2, 4), (2, 8, 16, 2, 8), (2, 4, 8, 2, 8)]
    yield "deformable_attention", Case(attended, reference.deformable_attention, shapes)

    def shuffled(x: Any, dy: Any) -> Any:
        return reference.pixel_shuffle(x, (2, 2)), reference.unfold(dy, x, (2, 2), **tiles)[0]

    tiles = {"stride": [2, 2], "padding": [(0, 0)] * 2, "dilation": [1, 1]}
    yield (
        "pixel_shuffle and its gradient",
        Case(functools.partial(ops.pixel_shuffle, factor=2), shuffled, [shape]),
    )
