"""The `--out` folder: which run it belongs to, its log, and the order of writes that survives a kill."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock

from ...models import _weights
from ...models._files import write_atomically
from ..errors import RunError
from .checkpoints import FORMAT_VERSION, Checkpoints
from .step import Learner

_OUTPUTS = ("metrics.jsonl", "checkpoints", _weights.FILE_NAME, "samples.png", "loss.png")


class RunFolder:
    def __init__(self, path: Path, identity: dict[str, Any]) -> None:
        self.path, self.identity = path, identity
        self.records: list[dict[str, Any]] = []
        self._log, self._checkpoints = path / "metrics.jsonl", Checkpoints(path / "checkpoints")

    def resume(self, like: Learner) -> tuple[int, Learner]:
        """Returns the last checkpoint, and drops the log's later lines: those steps will run again."""
        step, learner = self._checkpoints.restore(like)
        if self._log.exists():
            self.records = [record for record in _parse_lines(self._log) if record["step"] <= step]
            write_atomically(self._log, "".join(json.dumps(r) + "\n" for r in self.records).encode())
        return step, learner

    def log(self, record: dict[str, Any]) -> None:
        self.records.append(record)
        with self._log.open("a") as file:
            file.write(json.dumps(record) + "\n")

    def save_checkpoint(self, step: int, learner: Learner) -> None:
        with self._log.open("a") as file:
            os.fsync(file.fileno())  # a checkpoint is never ahead of the log
        self._checkpoints.save(step, learner)

    def save_weights(self, learner: Learner, metadata: dict[str, str]) -> None:
        _weights.save_weights(self.path / _weights.FILE_NAME, learner.params, learner.state, metadata)

    def save_picture(self, name: str, png: bytes) -> None:
        write_atomically(self.path / name, png)


@contextmanager
def claim(path: Path, identity: dict[str, Any], decay_steps: int) -> Iterator[RunFolder]:
    """Holds the folder for this run. `decay_steps` counts if neither `identity` nor the folder has any."""
    if path.exists() and not path.is_dir():
        raise RunError(f"--out {path} is a file, not a folder")
    _match(path, identity)  # before the lock file, so that a refusal leaves no trace
    path.mkdir(parents=True, exist_ok=True)
    try:
        held = filelock.FileLock(path / ".lock").acquire(blocking=False)
    except filelock.Timeout:
        raise RunError(f"{path} is in use by a run that is still going: choose another --out") from None
    with held:
        if (stored := _match(path, identity)) is None:
            stored = identity | {"decay_steps": identity["decay_steps"] or decay_steps}
            content = {"format_version": FORMAT_VERSION, "settings": stored}
            write_atomically(path / "run.json", json.dumps(content, indent=1).encode() + b"\n")
        yield RunFolder(path, stored)


def _match(path: Path, identity: dict[str, Any]) -> dict[str, Any] | None:
    """The folder's own record of this run, or `None` if it is free. Refuses anything else."""
    outputs, record = [name for name in _OUTPUTS if (path / name).exists()], path / "run.json"
    if not record.exists():
        if outputs:
            raise RunError(f"{path} holds {', '.join(outputs)} of a different run: choose another --out")
        return None
    try:
        content = json.loads(record.read_bytes())
        if (version := content["format_version"]) != FORMAT_VERSION:
            raise RunError(f"{record} has format version {version}, and this release reads {FORMAT_VERSION}")
        stored = dict(content["settings"])
    except (ValueError, KeyError, TypeError) as error:
        raise RunError(f"{record} is damaged or is not handgrad's: choose another --out") from error
    if not outputs:
        return None  # that run never made a step

    def describe(name: str) -> str:
        was, now = ("not given" if value is None else value for value in (stored.get(name), identity[name]))
        flag = name if name == "model" else "--" + name.replace("_", "-")
        return "the data differs" if name == "data" else f"{flag} was {was}, and is now {now}"

    differences = [
        describe(name)
        for name, value in identity.items()
        if _given(stored.get(name)) != _given(value) and (name, value) != ("decay_steps", None)
    ]
    if differences:
        advice = "repeat its flags to resume it, or choose another --out"
        raise RunError(f"{path} holds a different run ({'; '.join(differences)}): {advice}")
    return stored


def _given(value: Any) -> Any:
    """A switch that is off equals one that did not exist yet when the run began."""
    return None if value is False else value


def _parse_lines(log: Path) -> Iterator[dict[str, Any]]:
    for line in log.read_bytes().splitlines():
        try:
            record = json.loads(line)
        except ValueError:
            continue  # a kill cut it short
        if isinstance(record, dict) and "step" in record:
            yield record
