"""`tune` and its plans. A clock that the programs themselves advance stands in where time decides."""

import dataclasses
import functools
import json
import math
import os
import resource
import subprocess
import sys
import time
import warnings
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from every_method import problems_of
from handgrad import ops
from handgrad.ops._core import methods
from handgrad.ops._core.cases import Reduction, Sums
from handgrad.ops._core.choice import current_choice
from handgrad.ops._core.methods import Dispatcher, Method, always, never
from handgrad.ops._tools import plan, timing, trial, tune
from support import assert_close, normal

FIXTURE = Path(__file__).parent / "fixtures" / "plan-1.json"
X, W = normal(0, (4, 8, 8, 8), (8, 2, 3, 3), dtype="float32")


def layer(x, w):
    return ops.conv(x, w, padding=1, groups=4)


def network(x, w):
    """The fixture's: it must not change."""
    y = ops.batch_norm(ops.conv(x, w, stride=2, padding=1, groups=4), training=True)[0]
    y = ops.resize(ops.max_pool(y, 2), 5, method="linear")
    return jnp.sin(ops.adaptive_avg_pool(ops.avg_pool(y, 2, stride=1), 3)).sum()


@pytest.fixture(autouse=True)
def warnings_afresh():
    methods.warn_once.cache_clear()


class Toy(NamedTuple):
    """A family whose methods double x, and cost the seconds that they are told to. At NaN they fail."""

    function: object
    runs: list


@pytest.fixture
def toy(monkeypatch):
    now, runs = [0.0], []
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    monkeypatch.setattr(timing, "launch_seconds", lambda: 1e-5)
    monkeypatch.setattr(Dispatcher, "all", dict(Dispatcher.all))
    # Each call must end before the clock is read.
    monkeypatch.setattr(timing, "MAX_CALLS", 1)

    def make(in_context=None, **costs):
        def compute(name, case, x):
            if math.isnan((costs if case.choice.forced else costs | (in_context or {}))[name]):
                raise NotImplementedError("no such kernel\nand a long story")
            cost = costs[name] if case.choice.forced else (costs | (in_context or {}))[name]

            def run(x, _):
                now[0] += cost
                runs.append((name, x.size))
                return x * np.float32({"wrong": 2.02, "nan": np.nan}.get(name, 2))

            return jax.pure_callback(
                run, jax.ShapeDtypeStruct(x.shape, x.dtype), x, list(name.encode())
            )  # distinct programs

        plain, first, *others = (Method(name, functools.partial(compute, name)) for name in costs)
        table = [(first, always), *((method, never) for method in others)]
        case = type("Doubled", (Sums,), {"part": "doubling"})
        doubled = Dispatcher("toy", case, plain.compute)
        doubled.offer("cpu", table)
        return Toy(lambda x: doubled(Reduction((), current_choice(), "toy"), x)[0], runs)

    return make


def test_wrong_failing_and_slow_candidates_are_dropped_and_named(toy, capsys):
    function, runs = toy(
        plain=0.02, usual=0.01, wrong=0.001, nan=0.001, failing=math.nan, slow=5, quick=0.005
    )
    found = ops.tune(function, X)
    (row,) = found.rows
    assert (row.auto, row.method, found.default) == ("usual", "quick", "auto")
    assert row.times == pytest.approx({"plain": 0.02, "usual": 0.01, "slow": 5, "quick": 0.005})
    assert found.times == pytest.approx({"plain": 0.02, "auto": 0.01, "tuned": 0.005})
    assert row.dropped == {
        "wrong": "it differs from 'plain' by 1.0e-02",
        "nan": "it differs from 'plain' by inf",
        "failing": "no such kernel",
    }
    assert runs.count(("slow", X.size)) == 1
    assert all(f"{name}:" in text for text in (str(found), capsys.readouterr().err) for name in row.dropped)


@pytest.mark.parametrize(
    ("costs", "in_context", "method", "default"),
    [
        ({"plain": 0.02, "usual": 0.01, "quick": 0.0095}, {}, "usual", "auto"),  # not clearly quicker
        ({"plain": 4e-5, "usual": 1e-5, "quick": 5e-6}, {}, "usual", "auto"),  # by less than a launch
        ({"plain": 0.02, "usual": 0.01, "quick": 0.005}, {"quick": 0.015}, "usual", "auto"),
        ({"plain": 0.02, "usual": 0.01, "quick": 0.005}, {"plain": 0.001}, "plain", "plain"),
        (
            {"plain": 0.02, "wrong": 0.01, "quick": 0.015},
            {},
            "quick",
            "auto",
        ),  # "auto" is quickest, and wrong
        ({"plain": 0.02, "failing": math.nan, "quick": 0.015}, {}, "quick", "auto"),
        ({"plain": 0.02, "usual": 0.01, "quick": 0.005}, {"plain": math.nan}, "quick", "auto"),
        ({"plain": math.nan, "usual": 0.01, "quick": 0.005}, {}, "usual", "auto"),
    ],
)
def test_the_plan_is_the_quickest_whole_that_is_right(toy, costs, in_context, method, default):
    function, _ = toy(in_context, **costs)
    found = ops.tune(function, X)
    assert (found.rows[0].method, found.default) == (method, default)
    with ops.methods(found):
        assert ops.explain(function, X).rows[0].method == method


@pytest.mark.parametrize("spoil", [lambda y: y * 1.01, lambda y: y.at[0, 0, 0, 0].set(np.nan)])
@pytest.mark.parametrize(("wrong", "method"), [("tuned", "usual"), ("both", "plain")])
def test_a_choice_that_is_wrong_only_in_the_whole_function_is_dropped(toy, wrong, method, spoil, capsys):
    function, _ = toy(plain=0.02, usual=0.01, quick=0.005)

    def whole(x):
        choice = current_choice()
        is_wrong = choice.planned or (wrong == "both" and choice.default == "auto")
        return x.sum() * 10, spoil(function(x)) if is_wrong else function(x)

    assert ops.tune(whole, X).rows[0].method == method
    assert "dropped tuned: its result of shape (4, 8, 8, 8) differs" in capsys.readouterr().err


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_wrong_gradient_is_seen_in_the_last_digits_of_the_weights(dtype):
    def step(x, w):
        gradient = jax.grad(lambda w: jnp.sin(ops.conv(x, w, padding=1, groups=4, dtype=dtype)).mean())(w)
        return 65536.0 * x, w - 1e-3 * gradient * (1 if current_choice().default == "plain" else 0.2)

    assert set(ops.tune(step, X, W, seconds=0).times) == {"plain"}


@pytest.mark.parametrize("x", [X, np.ones_like(X), (X > 0).astype("uint8")], ids=["random", "ones", "bytes"])
def test_rounding_that_a_step_magnifies_is_no_disagreement(x):
    def step(x, key):
        def loss(w, bias):
            y = ops.batch_norm(ops.conv(x, w, bias, padding=1, groups=4), training=True)[0]
            return (jax.nn.relu(y) * X).sum()

        # The norm leaves the bias a gradient that is all rounding, and Adam's first step is its sign.
        gradients = jax.grad(loss, (0, 1))(W, X[0, 0, 0])
        return (
            gradients,
            jax.tree.map(jnp.sign, gradients),
            jax.random.split(key),
            jnp.array([np.nan, np.inf]),
        )

    found = ops.tune(step, x, jax.random.key(0), seconds=0)
    assert set(found.times) == {"tuned", "auto", "plain"}


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (lambda x: ops.avg_pool(x, 7, stride=8), X[:1, :1]),
        (lambda x: ops.conv(x, W[:, :1] - W[:, :1].mean((2, 3), keepdims=True), groups=8), 0 * X + 0.7),
        (lambda x: ops.batch_norm(x, training=True)[0], X + 1000),
    ],
    ids=["one element", "a sum that cancels", "a large mean"],
)
def test_a_lone_operators_rounding_is_no_disagreement(function, x):
    assert "auto" in ops.tune(function, x, seconds=0).times


def test_the_whole_function_goes_first_then_costly_problems_and_all_ends_in_time(toy, capsys):
    function, runs = toy(plain=1, usual=1, quick=0.5)
    found = ops.tune(lambda *arrays: list(map(function, arrays)), X[:1], X, X[:2], seconds=70)
    assert [(row.shapes.split()[1][0], bool(row.times), row.note) for row in found.rows] == [
        ("4", True, ""),
        ("2", False, "left: out of time"),
        ("1", False, "left: out of time"),
    ]
    whole = 3 * 2 * (1 + tune.MIN_ROUNDS)
    assert len({size for _, size in runs[:whole]}) == 3
    assert {size for _, size in runs[whole : whole + 16]} == {X.size}
    assert time.monotonic() <= 70 and found.times["tuned"] == pytest.approx(2.5)
    assert "2 of 3 problems keep 'auto'" in capsys.readouterr().err
    verdict, _, heading, row, *_ = str(found).splitlines()
    assert verdict.startswith("Use this plan: it changes 1 of") and heading.split()[:2] == ["work", "where"]
    assert "usual* 1000" in str(found) and "toy" in row


def test_a_wrong_rule_is_not_kept_when_time_runs_out(toy):
    function, _ = toy(plain=1, wrong=1, quick=0.1)
    (row,) = ops.tune(function, X, seconds=15).rows
    assert (row.method, row.note, list(row.dropped)) == ("plain", "left: out of time", ["wrong"])


def test_a_stored_plan_prints_in_120_columns():
    lines = str(plan.Plan.load(FIXTURE)).splitlines()
    assert len(lines) > 10 and max(map(len, lines)) <= 120


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "int32"])
@pytest.mark.parametrize(("window", "dilation"), [(3, 1), (2, 3), (24, 1)])
def test_made_up_pixels_have_no_tie_in_a_window(dtype, window, dilation):
    def pool(x):
        return ops.max_pool(x, window, stride=1, dilation=dilation, return_indices=dtype == "int32")

    function = (lambda x: pool(x)[1]) if dtype == "int32" else jax.grad(lambda x: pool(x).sum())
    problems = problems_of(function, jax.ShapeDtypeStruct((2, 3, 30, 31), dtype))
    assert problems
    for found in problems:
        x = found.case.operands(lambda like: np.zeros(like.shape, like.dtype))[-1].astype(float)
        span = (window - 1) * dilation + 1
        windows = np.lib.stride_tricks.sliding_window_view(x, (span, span), (1, 2))[
            ..., ::dilation, ::dilation
        ]
        assert np.isfinite(x).all() and np.diff(np.sort(windows.reshape(-1, window**2))).all()
        assert np.ptp(windows[0, 0, 0].reshape(3, -1).argmax(1)) > 0  # the channels' winners differ


def test_made_up_pixels_tell_a_wrong_maximum_from_the_right_one():
    (found,) = problems_of(lambda x: ops.max_pool(x, 2), jax.ShapeDtypeStruct((2, 3, 8, 8), "float32"))
    (x,) = trial._operands(found.case, None)
    right = found.dispatcher(found.case.problem, x)
    assert trial._error([x[:, ::2, ::2]], right) > trial._tolerance(found.case)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_under_the_callers_mesh(kind):
    def function(x, w):
        return ops.batch_norm(layer(x, w), training=True)[0]

    with jax.set_mesh(jax.sharding.Mesh(jax.devices()[::-1], "d", (kind,))):
        rows = ops.tune(function, jax.device_put(X, P("d")), W).rows
    assert len(rows) == 2 and all(set(row.times) == set(row.candidates) for row in rows)


def test_a_repeated_program_runs_each_time():
    runs = []

    def counted(x):
        return [jax.pure_callback(lambda x: runs.append(1) or 2 * x, jax.typeof(x), x)]

    assert_close(jax.jit(timing.repeated(counted, 5))(X), 2 * X)
    assert len(runs) == 5


def with_other_methods():
    """The fixture's rows, each with its first candidate that is not plain."""
    return [dataclasses.asdict(row) | {"method": row.candidates[1]} for row in plan.Plan.load(FIXTURE).rows]


def saved(tmp_path, **changes):
    """The fixture, as if it had been timed here."""
    path = tmp_path / "plan.json"
    path.write_text(json.dumps(json.loads(FIXTURE.read_text()) | {"device": plan.device_kind()} | changes))
    return path


@pytest.mark.parametrize("how", ["donating jit", "pmap", "sharded jit", "accelerate"])
def test_a_real_step(how, tmp_path):
    gradient, (x, w) = jax.grad(lambda x, w: jnp.sin(layer(x, w)).sum(), 1), map(jnp.asarray, (X, W))
    if how == "donating jit":
        step = jax.jit(lambda x, w: w - gradient(x, w), donate_argnums=1)
    elif how == "pmap":
        step, x = jax.pmap(lambda x, w: lax.psum(gradient(x, w), "d"), "d", in_axes=(0, None)), x[:, None]
    elif how == "sharded jit":
        mesh = jax.make_mesh((4,), ("d",), (AxisType.Auto,))
        step, x = jax.jit(gradient), jax.device_put(x, jax.NamedSharding(mesh, P("d")))
    else:
        step = ops.accelerate(
            lambda x, w: lax.conv_general_dilated(x, w, (1, 1), "SAME", feature_group_count=4)
        )
    with ops.methods("plain", without=["lanes"]):
        found = ops.tune(step, x, w)
    assert not x.is_deleted() and not w.is_deleted()
    assert set(found.times) == {"tuned", "auto", "plain"}
    for row in found.rows:
        assert set(row.times) == set(row.errors) == set(row.candidates) and max(row.errors.values()) < 1e-5
        assert "lanes" not in row.times and ("blocks" in row.times) == (how != "sharded jit")

    found.save(tmp_path / "plan.json")
    assert plan.Plan.load(tmp_path / "plan.json") == found
    with warnings.catch_warnings(action="error"), ops.methods(tmp_path / "plan.json"):
        assert {row.problem: row.method for row in ops.explain(step, x, w).rows} == {
            row.problem: row.method for row in found.rows
        }
        result = step(x.copy(), w.copy())
    assert_close(result, step(x, w), 1e-5)


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_plan_opens_whole_and_names_todays_problems(version, tmp_path):
    stored = plan.Plan.load(fixture := FIXTURE.with_name(f"plan-{version}.json"))
    text = fixture.read_text().replace(" causal", "")  # which version 1 had in its keys
    stored.save(tmp_path / "again.json")
    assert json.loads((tmp_path / "again.json").read_text()) == json.loads(text) | {"version": 2}
    rows = [row | {"method": row["candidates"][1]} for row in json.loads(fixture.read_text())["rows"]]
    path = saved(tmp_path, rows=rows, jax="0.1", version=version)
    with warnings.catch_warnings(action="error"), ops.methods(path):
        found = ops.explain(jax.grad(network, (0, 1)), X, W).rows
    assert {row.problem: row.method for row in found} == {
        row.problem: row.candidates[1] for row in stored.rows
    }


def test_a_plan_that_cannot_be_written_leaves_the_old_file(tmp_path):
    path, stored = saved(tmp_path), plan.Plan.load(FIXTURE)
    before, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with pytest.raises(OSError):
            stored.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_bytes() == before and list(tmp_path.iterdir()) == [path]


def test_saving_keeps_a_files_permissions(tmp_path):
    (path := saved(tmp_path)).chmod(0o600)
    plan.Plan.load(FIXTURE).save(path)
    assert path.stat().st_mode & 0o777 == 0o600 and plan.Plan.load(path) == plan.Plan.load(FIXTURE)


def test_unlisted_problems_get_the_default_and_without_overrides_a_row(tmp_path):
    rows = [
        dataclasses.asdict(row) | {"method": "cudnn"}
        for row in plan.Plan.load(FIXTURE).rows
        if row.operator == "conv"
    ]
    with ops.methods(saved(tmp_path, rows=rows, default="plain")):
        assert {row.method for row in ops.explain(network, X, W).rows if row.operator != "conv"} == {"plain"}
        assert ops.explain(network, X, W).rows[0].method == "cudnn"
        with ops.methods(without=["cudnn"]):
            assert ops.explain(network, X, W).rows[0].method == "plain"


@pytest.mark.parametrize("fault", ["device", "platform", "gone", "not right"])
def test_what_no_longer_fits_warns_once_and_gets_auto(fault, tmp_path):
    method = {"gone": "fourier", "not right": "pointwise"}.get(fault, "plain")
    rows = [dataclasses.asdict(row) | {"method": method} for row in plan.Plan.load(FIXTURE).rows]
    path = saved(tmp_path, rows=rows, default="plain", **({"device": "TPU v9"} if fault == "device" else {}))
    explain = functools.partial(ops.explain, network, X, W, platform="gpu" if fault == "platform" else "cpu")
    with pytest.warns(UserWarning, match="'auto'") as caught:
        for _ in range(2):
            with ops.methods(path):
                found = explain()
    assert len(caught) == 1 and found == explain()


def test_two_processes_get_one_program_from_one_file(tmp_path):
    rows = with_other_methods()
    path, step = saved(tmp_path, rows=rows), "jax.jit(jax.grad(network, (0, 1))).lower(X, W).as_text()"
    program = f"import jax; from test_tune import network, X, W; print({step}, end='')"
    folders = os.pathsep.join(map(str, Path(__file__).parents[:2]))
    variables = os.environ | {"HANDGRAD_METHODS": str(path), "PYTHONPATH": folders}
    texts = [
        subprocess.check_output(
            [sys.executable, "-c", program], env=variables | {"PYTHONHASHSEED": seed}, text=True
        )
        for seed in "12"
    ]
    assert texts[0] == texts[1] != jax.jit(jax.grad(network, (0, 1))).lower(X, W).as_text()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_plan_that_an_editor_saved(encoding, tmp_path):
    (tmp_path / "plan.json").write_text(FIXTURE.read_text(), encoding, newline="\r\n")
    assert plan.Plan.load(tmp_path / "plan.json") == plan.Plan.load(FIXTURE)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda text: text[:200], "Unterminated|Expecting"),
        (lambda text: "", "Expecting value"),
        (lambda text: "[" * 100_000, "recursion|Expecting|overflow"),
        (lambda text: "[1]", "not saved by `tune`"),
        (lambda text: text.replace('"version": 1', '"version": 3'), "format version 3"),
        (lambda text: text.replace('"method"', '"metod"'), "'method' is missing"),
        (lambda text: text.replace('"count": 1', '"count": "1"'), "'count' is missing, or is not"),
        (lambda text: text.replace('"default": "', '"default": "x'), "its default is 'x"),
    ],
)
def test_a_damaged_plan_is_named(damage, words, tmp_path):
    (tmp_path / "plan.json").write_text(damage(FIXTURE.read_text()))
    with pytest.raises(ValueError, match=f"plan.json cannot be read as a plan: .*({words})"):
        ops.methods(tmp_path / "plan.json")


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: ops.tune(jnp.sin, X), ValueError, "fn has nothing to tune"),
        (
            lambda: ops.tune(lax.conv, X, W.repeat(4, 1), (1, 1), "SAME"),
            ValueError,
            "accelerate does not wrap it",
        ),
        (lambda: ops.tune(ops.methods("plain")(layer), X, W), ValueError, "whose method is left open"),
        (lambda: ops.tune(ops.methods("auto")(layer), X, W), ValueError, "whose method is left open"),
        (lambda: ops.tune(layer, jax.ShapeDtypeStruct(X.shape, X.dtype), W), TypeError, "needs real arrays"),
        (lambda: ops.tune(layer, X, W, seconds=-1), ValueError, "seconds must lie between 0 and inf"),
    ],
)
def test_refusals(call, error, words):
    with pytest.raises(error, match=words):
        call()
