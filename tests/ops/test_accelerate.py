"""`accelerate(fn)` has the effects of `fn`. Its convolutions are in `test_lax_bridge`."""

import collections
import dataclasses
import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from handgrad import ops
from support import assert_close, normal

pytestmark = pytest.mark.filterwarnings("error")
X, W = normal(0, (4, 3, 6), (3, 3, 3), dtype="float32")
last_output = None


def layer(x):
    return lax.conv(x, W, [1], "SAME")


@dataclasses.dataclass(slots=True)
class Slotted:
    y: object = None

    def keep(self, x):
        self.y = layer(x)


@pytest.mark.parametrize(
    ("make", "write", "read"),
    [
        (dict, lambda box, y: box.update(y=y), lambda box: box["y"]),
        (list, lambda box, y: box.append(("name", y)), lambda box: box[0][1]),
        (collections.deque, lambda box, y: box.append(y), lambda box: box.pop()),
        (lambda: collections.defaultdict(list), lambda box, y: box[0].append(y), lambda box: box[0][0]),
        (types.SimpleNamespace, lambda box, y: setattr(box, "y", y), lambda box: box.y),
        (Slotted, lambda box, y: setattr(box, "y", {"deep": y}), lambda box: box.y["deep"]),
        (list, lambda box, y: box.append(lambda: y), lambda box: box[0]()),
        (list, lambda box, y: box.append(jax.vjp(lambda z: z * y, y)[1]), lambda box: box[0](X * 0 + 1)[0]),
    ],
)
def test_a_write_arrives_in_an_argument_and_in_a_closure(make, write, read):
    passed, captured = make(), make()
    assert (
        ops.accelerate(lambda box, x: write(box, layer(x)) or write(captured, -layer(x)) or box)(passed, X)
        is passed
    )
    assert_close([read(passed), read(captured)], [layer(X), -layer(X)], 1e-5)


def test_a_write_arrives_in_self_a_nonlocal_and_a_global():
    first, second, total = Slotted(), Slotted(), 0

    def add(x):
        global last_output
        nonlocal total
        last_output = layer(x)
        total += last_output

    for function in (first.keep, functools.partial(Slotted.keep, second), add, add):
        ops.accelerate(function)(X)
    assert_close([first.y, second.y, last_output, total / 2], [layer(X)] * 4, 1e-5)


def test_a_write_arrives_in_a_class_and_in_a_methods_global():
    class Recorder:
        def __call__(self, x):
            global last_output
            type(self).last, last_output = layer(x), 3 * layer(x)

    ops.accelerate(Recorder())(X)
    assert_close([Recorder.last, last_output / 3], [layer(X)] * 2, 1e-5)


def test_one_object_under_two_names_is_one_object_also_under_jit_and_grad():
    def write_then_read(first, second):
        first["x"] = layer(first["x"])
        return second["x"].sum()

    def loss(wrap, x):
        box = {"x": x}
        return wrap(write_then_read)(box, box) * box["x"].mean()

    found, expected = (
        jax.jit(jax.grad(functools.partial(loss, wrap)))(X) for wrap in (ops.accelerate, lambda f: f)
    )
    assert_close(found, expected, 1e-5)


def test_numpy_arguments_stay_numpy():
    large, fine = ops.accelerate(lambda a, b: (a + 1, b - 1))(np.array([2**40 + 1]), np.array([1 + 1e-12]))
    assert large.tolist() == [2**40 + 2] and fine.tolist() == [1 + 1e-12 - 1]


def test_results_keep_their_kinds():
    def function(key):
        return jnp.asarray(X), jnp.asarray(1.0), jax.random.split(key), np.ones(2), 3, jnp.zeros(())

    for found, expected in zip(ops.accelerate(function)(jax.random.key(0)), function(jax.random.key(0))):
        assert type(found) is type(expected) and jax.typeof(found) == jax.typeof(expected)


def test_a_write_to_a_numpy_argument_is_named_and_happens_once_and_in_order():
    def use_then_double(x):
        y = layer(x + 0)
        x *= 2
        return y

    x = X.copy()
    with pytest.warns(UserWarning, match="writes to a NumPy argument"):
        y = ops.accelerate(use_then_double)(x)
    assert_close([y, x], [layer(X), 2 * X], 1e-5)


def test_an_untraceable_functions_changes_happen_once_and_the_warning_tells_of_the_rest():
    def branching(state, x):
        state["calls"] += next(ones)
        state["outputs"].append(layer(x))
        return 1 if state["outputs"][0].sum() > 0 else -1

    state, ones = {"calls": 0, "outputs": []}, (1 for _ in range(2))
    with pytest.warns(UserWarning, match="iterator, may repeat"):
        assert ops.accelerate(branching)(state, X) == np.sign(layer(X).sum())
    assert_close(state, {"calls": 1, "outputs": [layer(X)]}, 0)


def test_a_returned_iterator_is_named():
    with pytest.warns(UserWarning, match="returns an iterator"):
        assert_close(list(ops.accelerate(lambda x: iter([layer(x)]))(X)), [layer(X)], 0)


def test_a_failure_in_the_run_leaves_no_tracer_behind():
    state = {"x": X}
    with jax.debug_nans(True), pytest.raises(FloatingPointError):
        ops.accelerate(lambda state: state.update(x=jnp.log(-jnp.abs(state["x"]))))(state)
    assert state["x"] is X


def test_a_reference_is_written_once():
    total = jax.new_ref(jnp.zeros(X.shape))
    ops.accelerate(lambda total, x: jax.ref.addupdate(total, ..., layer(x)))(total, X)
    assert_close(total[...], layer(X), 1e-5)


@pytest.mark.skipif(not hasattr(jax.config, "jax_remat3"), reason="this JAX has one form of checkpoint")
def test_accelerate_reaches_inside_the_new_checkpoint():
    def loss(x):
        policy = jax.checkpoint_policies.dots_saveable
        return jax.checkpoint(lambda x: jnp.sin(jax.checkpoint(layer)(x)), policy=policy)(x).sum()

    before = jax.config.jax_remat3
    jax.config.update("jax_remat3", True)
    try:
        for gradient in (jax.grad(ops.accelerate(loss)), ops.accelerate(jax.grad(loss))):
            assert "conv_general_dilated[" not in str(jax.make_jaxpr(gradient)(X))
            assert_close(jax.jit(gradient)(X), jax.jit(jax.grad(loss))(X), 1e-5)
    finally:
        jax.config.update("jax_remat3", before)
