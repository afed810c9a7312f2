"""The methods that `tune` found quickest on one kind of device, and their file."""

import dataclasses
import json
import os
import platform
import re
import shutil
import typing
from pathlib import Path
from typing import Any

import jax

from .._core.choice import Choice
from .._core.methods import warn_once
from .table import LEFT, Table, TimedRow

FORMAT, VERSION = "handgrad plan", 2
DEFAULTS = ("auto", "plain")


@dataclasses.dataclass(frozen=True, repr=False)
class Plan(Table):
    rows: tuple[TimedRow, ...]
    default: str  # for the problems that it does not list
    times: dict[str, float]  # of the whole function, in seconds: "tuned", "auto" and "plain"
    platform: str
    device: str
    jax: str

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the JSON file that `methods` and `HANDGRAD_METHODS` take."""
        text = json.dumps(
            {"format": FORMAT, "version": VERSION, **_as_json(self)}, indent=1, default=_as_json
        )
        if (target := Path(path)).exists() and not target.is_file():  # such as a pipe
            target.write_text(text + "\n", "utf-8")
            return
        target = target.resolve()
        draft = target.with_name(f"{target.name}.{os.getpid()}.tmp")
        try:  # the old file stays until the new one is whole
            draft.write_text(text + "\n", "utf-8")
            if target.exists():
                shutil.copymode(target, draft)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)

    @classmethod
    def load(cls, path: Path) -> "Plan":
        try:
            stored = json.loads(path.read_bytes())
            if not isinstance(stored, dict) or stored.get("format") != FORMAT:
                raise ValueError("it was not saved by `tune`")
            if stored.get("version") not in (1, VERSION):
                raise ValueError(
                    f"it has format version {stored.get('version')!r}, and this handgrad reads 1 to {VERSION}"
                )
            plan = _checked(cls, stored, "the plan")
            if plan.default not in DEFAULTS:
                raise ValueError(f"its default is {plan.default!r}, not 'auto' or 'plain'")
            if len({row.problem for row in plan.rows}) < len(plan.rows):
                raise ValueError("it lists a problem twice")
        except (OSError, ValueError, RecursionError) as error:
            raise ValueError(f"{path} cannot be read as a plan: {error}") from None
        return _from_version_1(plan) if stored["version"] == 1 else plan

    def on_this_device(self) -> Choice:
        if self.device != (here := device_kind()):
            warn_once(
                f"the plan was timed on {self.device!r}, and this is {here!r}, which gets 'auto': tune again"
            )
            return Choice()
        planned = frozenset({row.problem: row.method for row in reversed(self.rows)}.items())
        return Choice(self.default, planned=planned, planned_for=self.platform)

    def _caption(self) -> str:
        changed = sum(row.method != row.auto for row in self.rows)
        if self.default == "plain":
            verdict = "Use 'plain': no faster choice gives its results."
        elif changed:
            verdict = f"Use this plan: it changes {changed} of the methods."
        else:
            verdict = "Keep 'auto': nothing that was timed is faster."
        times = ", ".join(f"{name} {1e3 * seconds:.4g} ms" for name, seconds in self.times.items())
        timed = f"{sum(bool(row.times) for row in self.rows)} of {len(self.rows)} problems were timed alone"
        left = sum(row.note == LEFT for row in self.rows)
        timed += f"; {left} more need more `seconds`" * bool(left)
        return f"{verdict} The whole function, on {self.device} with JAX {self.jax}: {times}. {timed}."

    def _cells(self) -> list[dict[str, str]]:
        def outcome(row: TimedRow) -> str:
            quickest_first = sorted(row.times, key=row.times.__getitem__)
            times = (
                f"{name}{'*' * (name == row.auto)} {1e3 * row.times[name]:.4g}" for name in quickest_first
            )
            dropped = (f"dropped {name}: {why}" for name, why in row.dropped.items())
            return "; ".join(filter(None, [", ".join(times), *dropped]))

        timed = (row for row in self.rows if row.times or row.dropped)
        return [row.cells() | {"ms alone; * is the default": outcome(row)} for row in timed]


def _from_version_1(plan: Plan) -> Plan:
    """Its keys told causal convolutions from others. Two rows may now name one problem; the first holds."""
    rows = (dataclasses.replace(row, problem=row.problem.replace(" causal", "")) for row in plan.rows)
    return dataclasses.replace(plan, rows=tuple(rows))


def device_kind() -> str:
    """JAX calls every processor "cpu", so that gets its model's name."""
    device, linux = jax.local_devices()[0], Path("/proc/cpuinfo")
    if device.platform != "cpu":
        return device.device_kind
    if not linux.exists():
        return f"cpu: {platform.processor() or platform.machine()}"
    # A virtual machine may give several generations one name, and an Arm processor has only numbers.
    fields = dict(
        re.findall(r"^(model name|cpu dispatcher|model|CPU part)\s*: (.*)", linux.read_text(), re.MULTILINE)
    )
    name = fields.pop("model name", platform.machine())
    return f"cpu: {name} ({', '.join(map(' '.join, fields.items()))})"


def _stored_fields(kind: Any) -> list[dataclasses.Field[Any]]:
    return [field for field in dataclasses.fields(kind) if field.compare]


def _as_json(record: Any) -> dict[str, Any]:
    return {field.name: getattr(record, field.name) for field in _stored_fields(record)}


def _checked(kind: Any, value: Any, name: str) -> Any:
    """The JSON `value` as the annotated type."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    stored_as = dict if dataclasses.is_dataclass(kind) else list if origin is tuple else origin or kind
    accepted: Any = (int, float) if kind is float else stored_as
    if not isinstance(value, accepted):
        raise ValueError(f"{name} is missing, or is not a {stored_as.__name__}")
    if origin is tuple:
        return tuple(_checked(arguments[0], item, f"an item of {name}") for item in value)
    if origin is dict:
        return {key: _checked(arguments[1], item, f"an item of {name}") for key, item in value.items()}
    if stored_as is dict:
        fields = _stored_fields(kind)
        return kind(
            **{each.name: _checked(each.type, value.get(each.name), repr(each.name)) for each in fields}
        )
    return value
