"""Small random networks that mix the operators with stock JAX, so that XLA fuses across their borders."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from handgrad import ops


class Step(NamedTuple):
    name: str
    function: Callable  # of its inputs, then its weights
    inputs: list  # numbers of earlier results, where 0 is the program's input
    weights: list  # shapes


@dataclasses.dataclass
class Program:
    """Draws itself. Each method that `KINDS` names adds a layer after the last result."""

    rng: np.random.Generator
    shapes: list  # of the input and of each step's result
    layout: str
    stock_conv: Callable = lax.conv_general_dilated
    steps: list = dataclasses.field(default_factory=list)

    def __call__(self, x, weights, wrap=lambda function: function):
        results = [x]
        for step, own in zip(self.steps, weights):
            results.append(wrap(step.function)(*(results[number] for number in step.inputs), *own))
        return results[-1]

    def __str__(self):
        lines = (f"{step.name} of {step.inputs}: {shape}" for step, shape in zip(self.steps, self.shapes[1:]))
        return "\n".join([f"{self.layout} {self.shapes[0]}", *lines])

    def draw_weights(self, rng):
        """Scaled so that results stay near 1."""
        return [
            [rng.standard_normal(shape, np.float32) / np.float32(np.prod(shape[1:]) ** 0.5) for shape in own]
            for own in (step.weights for step in self.steps)
        ]

    def add(self, function, *weights, inputs=None, **options):
        inputs = inputs or [len(self.steps)]
        name, function = f"{function.__name__} {options}", functools.partial(function, **options)
        shapes = [*(self.shapes[number] for number in inputs), *weights]
        self.shapes.append(
            jax.eval_shape(function, *(jax.ShapeDtypeStruct(s, "float32") for s in shapes)).shape
        )
        self.steps.append(Step(name, function, inputs, list(weights)))

    def add_operator(self, function, *weights, **options):
        self.add(function, *weights, layout=self.layout, **options)

    def one_of(self, *values):
        return values[self.rng.integers(len(values))]

    def size_of(self, shape):
        return shape[self.layout.index("H")], shape[self.layout.index("W")]

    @property
    def size(self):
        return self.size_of(self.shapes[-1])

    @property
    def channels(self):
        return self.shapes[-1][self.layout.index("C")]

    def convolve(self):
        groups = self.one_of(1, 1, *(n for n in (2, 4, self.channels) if self.channels % n == 0))
        outputs = self.one_of(self.channels, self.channels, 4 * groups if groups < 8 else groups)
        kernel = self.one_of(1, 2, 3, 3)
        weight = outputs, self.channels // groups, kernel, kernel
        options = {"stride": self.one_of(1, 1, 1, 2), "dilation": self.one_of(1, 1, 1, 2), "groups": groups}
        mode = self.one_of("zeros", "zeros", "zeros", "reflect", "circular")
        self.add_operator(ops.conv, weight, (outputs,), padding="same", padding_mode=mode, **options)

    def convolve_transposed(self):
        kernel, stride = self.one_of(2, 3, 4), 2 if max(self.size) <= 16 else 1
        weight = self.channels, self.one_of(self.channels, 3), kernel, kernel
        self.add_operator(ops.conv_transpose, weight, stride=stride, padding="same")

    def convolve_causally(self):
        """Over the pixels in reading order, in two calls. If it is packed, each line is a document."""

        def in_two_calls(x, weight, bias, is_packed, layout, **options):
            time, width = layout.index("H"), x.shape[layout.index("W")]
            tokens, state, results = lax.collapse(x, time, time + 2), None, []
            lines = np.tile(np.arange(tokens.shape[time]) // width, (len(x), 1))
            for part, ids in zip(jnp.split(tokens, [1], time), np.split(lines, [1], 1)):
                options |= {"segment_ids": ids if is_packed else None, "layout": layout.replace("H", "")}
                y, state = ops.causal_conv(part, weight, bias, state, **options)
                results.append(y)
            return jnp.concatenate(results, time).reshape(x.shape)

        self.add_operator(
            in_two_calls,
            (self.channels, 1, self.one_of(2, 4, 4, 9)),
            (self.channels,),
            is_packed=self.one_of(False, True),
            activation=self.one_of(None, jax.nn.silu),
            dilation=self.one_of(1, 1, 2),
        )

    def convolve_in_lax(self):
        def stock_conv(x, weight):
            return self.stock_conv(x, weight, (1, 1), "SAME", None, None, (self.layout, "OIHW", self.layout))

        self.add(stock_conv, (self.one_of(self.channels, 8), self.channels, 3, 3))

    def multiply(self):
        def product(x, matrix):
            return jnp.einsum(f"{self.layout},OC->{self.layout.replace('C', 'O')}", x, matrix)

        self.add(product, (self.channels, self.channels))

    def activate(self):
        self.add(self.one_of(jnp.tanh, jnp.tanh, jnp.sin, jax.nn.silu, jax.nn.leaky_relu))

    def normalise(self):
        def batch_norm(*arrays, layout):
            return ops.batch_norm(*arrays, training=True, layout=layout)[0]

        def group_norm(x, *affine, layout):
            return ops.group_norm(x, 1, *affine, layout=layout)

        if min(self.size) > 2:  # the variance of a few values can be tiny, and magnify their rounding
            norm = self.one_of(batch_norm, batch_norm, group_norm, ops.instance_norm)
            self.add_operator(
                norm,
                (self.channels,),
                (self.channels,),
            )

    def pool(self):
        window, stride = self.one_of((2, 2), (3, 2), (3, 2), (3, 1), (5, 1))
        if min(self.size) >= 2:
            pool = self.one_of(ops.max_pool, ops.max_pool, ops.avg_pool)
            self.add_operator(pool, window=window, stride=stride, padding=(window - 1) // 2)

    def pool_adaptively(self):
        pool = self.one_of(ops.adaptive_max_pool, ops.adaptive_avg_pool)
        self.add_operator(pool, output_size=tuple(max(2 * n // 3, 1) for n in self.size))

    def pool_and_unpool(self):
        def unpooled(x, size, layout):
            pooled = ops.max_pool(x, 2, ceil_mode=True, return_indices=True, layout=layout)
            return ops.max_unpool(*pooled, size, layout=layout) + x

        self.add_operator(unpooled, size=self.size)

    def unfold_and_fold(self):
        def refolded(x, size, **options):
            return ops.fold(jnp.sin(ops.unfold(x, **options)), size, **options) / 3

        self.add_operator(refolded, size=self.size, window=3, padding=1, stride=self.one_of(1, 2))

    def resize(self, size=None):
        size = size or tuple(self.one_of(2 * n, n + 3) if n <= 16 else n // 2 for n in self.size)
        self.add_operator(ops.resize, size=size, method=self.one_of("nearest", "linear", "cubic"))

    def warp(self):
        """With no flow, every point lies where two cells meet. The result has no derivative in it there."""

        def warped(x, flow, size, moves, **options):
            lattice = np.stack(np.meshgrid(*map(np.arange, size[::-1])), -1).astype(np.float32)
            flow = flow if moves else lax.stop_gradient(flow) * 0
            points = lattice + jnp.zeros_like(x[:, :1, :1, :1]) + flow.reshape(1, 1, 1, 2)
            if options["align_corners"]:
                return ops.grid_sample(
                    x, 2 * points / (np.float32(size[::-1]) - 1)[None, None, None] - 1, **options
                )
            return ops.grid_sample(
                x, (2 * points + 1) / np.float32(size[::-1])[None, None, None] - 1, **options
            )

        if min(self.size) > 1:
            self.add_operator(
                warped, (2,), size=self.size, moves=self.one_of(False, True), **self._sampling()
            )

    def warp_affinely(self):
        def transformed(x, change, size, moves, **options):
            change = change / 8 if moves else lax.stop_gradient(change) * 0
            theta = jnp.zeros_like(x[:, 0, :1, :1]) + (np.eye(2, 3, dtype=np.float32) + change)[None]
            return ops.grid_sample(
                x, ops.affine_grid(theta, size, align_corners=options["align_corners"]), **options
            )

        self.add_operator(
            transformed, (2, 3), size=self.size, moves=self.one_of(False, True), **self._sampling()
        )

    def pool_regions(self):
        """Two boxes, side by side. If they do not move, their samples lie where pixels meet."""

        def pooled(x, change, size, moves, layout, **options):
            change = change / 4 if moves else lax.stop_gradient(change) * 0
            height, width = size
            corners = np.float32([[0, 0, width, height], [1, 1, width + 1, height + 1]]) + change
            boxes = jnp.zeros_like(x[:, 0, :1, :1]) + corners[None] / 0.3
            y = ops.roi_align(x, boxes, size, aligned=True, spatial_scale=0.3, layout=layout, **options)
            return y[:, 0] - y[:, 1] / 2

        ratio = self.one_of(1, 2, None)
        # An adaptive count jumps where a side is a multiple of the bins.
        moves = not ratio or self.one_of(False, True)
        self.add_operator(pooled, (2, 4), size=self.size, moves=moves, sampling_ratio=ratio)

    def convolve_deformably(self):
        def deformed(x, weight, predictor, moves, layout):
            options = {"padding": 1, "layout": layout}
            predicted = ops.conv(jnp.tanh(x), predictor, layout=layout)
            offset, mask = jnp.split(predicted, [18], layout.index("C"))
            offset = offset if moves else lax.stop_gradient(offset) * 0
            return ops.deform_conv(x, offset, weight, mask=jax.nn.sigmoid(mask), **options)

        weights = (self.channels, self.channels, 3, 3), (27, self.channels, 1, 1)
        self.add_operator(deformed, *weights, moves=self.one_of(False, True))

    def attend(self):
        """Each pixel asks two levels, near its own centre."""

        def attended(x, moves, gains, size, layout):
            image = jnp.moveaxis(x, layout.index("C"), -1)
            centres = (np.indices(size, np.float32).reshape(2, -1).T[:, ::-1] + 0.5) / np.float32(size[::-1])
            zeros = jnp.zeros_like(lax.collapse(image, 1, 3)[..., :1, None, None])
            points = zeros[..., None] + (centres[:, None, None, None] + moves[None, None] / 8)[None]
            levels = [image[:, :, :, None], image[:, ::2, ::2, None]]
            y = ops.deformable_attention(levels, points, zeros + gains[None, None, None])
            return jnp.moveaxis(y[:, :, 0].reshape(image.shape), -1, layout.index("C"))

        self.add_operator(attended, (2, 3, 2), (2, 3), size=self.size)

    def shuffle(self):
        if self.channels % 4 == 0 and max(self.size) <= 16:
            self.add_operator(ops.pixel_shuffle, factor=2)
        elif self.channels <= 16 and not any(n % 2 for n in self.size):
            self.add_operator(ops.pixel_unshuffle, factor=2)

    def _sampling(self):
        return {
            "method": self.one_of("linear", "linear", "cubic"),
            "padding_mode": self.one_of("zeros", "border", "reflection"),
            "align_corners": self.one_of(False, True),
        }

    def skip(self):
        axis = self.layout.index("C")
        if earlier := [n for n, shape in enumerate(self.shapes[:-1]) if shape[axis] == self.channels]:
            number = self.one_of(*earlier)
            if self.size != self.size_of(self.shapes[number]):
                self.resize(self.size_of(self.shapes[number]))
            self.add(self.one_of(jnp.add, blend, gate), inputs=[len(self.steps), number])

    def stage(self):
        self.one_of(self.convolve, self.convolve_in_lax)()
        self.activate()
        self.pool()

    def pyramid(self):
        """What a pool loses, between two layers that store their results."""
        if min(self.size) < 2:  # it would lose nothing, and leave only zeros to compare
            return
        self.convolve_in_lax()
        number, size = len(self.steps), self.size
        self.pool()
        self.resize(size)
        self.add(jnp.subtract, inputs=[len(self.steps), number])
        self.convolve_in_lax()

    def score(self):
        def cross_entropy(x):
            return ops.binary_cross_entropy_with_logits(x, jax.nn.sigmoid(x[..., ::-1]), reduction="none")

        self.add(cross_entropy)


def blend(x, earlier):
    return x - 0.5 * earlier


def gate(x, earlier):
    return jnp.tanh(x) * earlier


# How often each is drawn.
KINDS = {
    Program.convolve: 4,
    Program.convolve_transposed: 1,
    Program.convolve_causally: 2,
    Program.convolve_in_lax: 1,
    Program.multiply: 1,
    Program.activate: 3,
    Program.normalise: 2,
    Program.pool: 2,
    Program.pool_adaptively: 1,
    Program.pool_and_unpool: 1,
    Program.unfold_and_fold: 1,
    Program.resize: 1,
    Program.warp: 3,
    Program.warp_affinely: 1,
    Program.pool_regions: 1,
    Program.convolve_deformably: 1,
    Program.attend: 1,
    Program.shuffle: 1,
    Program.skip: 4,
    Program.stage: 4,
    Program.pyramid: 1,
    Program.score: 1,
}


def draw_program(rng, batch, is_tiny, **fields):
    size = (rng.choice([4, 6, 8]),) * 2 if is_tiny else rng.choice([16, 24, 29, 32], 2)
    sizes = {"N": batch, "C": rng.choice([3, 4, 8, 8, 16]), "H": size[0], "W": size[1]}
    layout = str(rng.choice(["NHWC", "NHWC", "NCHW"]))
    program = Program(rng, [tuple(int(sizes[axis]) for axis in layout)], layout, **fields)
    kinds = [kind for kind, count in KINDS.items() for _ in range(count)]
    program.one_of(Program.convolve, Program.convolve_in_lax, Program.stage)(program)
    while len(program.steps) < 7:
        program.one_of(*kinds)(program)
    return program
