"""Which run a folder belongs to, by its `run.json`, and whether that is the run at hand."""

import json
import shlex
from pathlib import Path
from typing import Any, NamedTuple

from ...models._files import write_atomically
from ...models._weights import FILE_NAME, read_weights
from ..data.dataset import Notes
from ..errors import RunError
from ..flags import spelled
from .checkpoints import stored_steps

FORMAT_VERSION = 1
_READING = 3  # counts the ways in which releases have read data: see `Notes`
_INPUTS = ("classes", "shape", "mean", "std", "value_range")
_OUTPUTS = ("metrics.jsonl", "checkpoints", FILE_NAME, "samples.png", "loss.png")


class Identity(NamedTuple):
    settings: dict[str, Any]  # the flags that decide the losses, and the fingerprint of the "data"
    reading: dict[str, str]  # the weights' metadata: the classes and inputs that the data gave
    notes: Notes


def record(path: Path, settings: dict[str, Any], **more: Any) -> dict[str, Any]:
    content = {"format_version": FORMAT_VERSION, "reading": _READING, "settings": settings} | more
    write_atomically(path / "run.json", json.dumps(content, indent=1).encode() + b"\n")
    return content


def match(path: Path, identity: Identity) -> dict[str, Any] | None:
    """The folder's own record of this run, or `None` if it is free. Refuses anything else."""
    outputs, file = [name for name in _OUTPUTS if (path / name).exists()], path / "run.json"
    if not file.exists():
        if outputs:
            raise refusal(path, f"{path} holds {', '.join(outputs)} of a different run")
        return None
    try:
        content = json.loads(file.read_bytes())
        if (version := content["format_version"]) != FORMAT_VERSION:
            raise RunError(f"{file} has format version {version}, and this release reads {FORMAT_VERSION}")
        stored = content["settings"] | {"decay_steps": int(content["settings"]["decay_steps"])}
    except (ValueError, KeyError, TypeError) as error:
        raise refusal(path, f"{file} is damaged or is not handgrad's") from error
    if not outputs:
        return None  # that run never made a step
    was = Identity(stored, weights_metadata(path), Notes())
    corrections: list[str] = []
    if "value_range" not in stored:
        was, corrections = _from_first_reading(was, identity)
    if "reading" not in content and identity.notes.rereadings:
        was.reading.pop("value_range", None)  # it may follow from them, and resuming names them
    if stored.get("start_from"):  # the run keeps the mean and deviation that it started with
        was = was._replace(reading={k: x for k, x in was.reading.items() if k not in ("mean", "std")})
    if changes := _changes(was, identity) + corrections:
        cause = f"{path} holds a different run ({'; '.join(changes)})"
        raise refusal(path, cause, "" if corrections else "repeat its flags and data to resume it, or ")
    if FILE_NAME in outputs and not stored_steps(path / "checkpoints"):
        raise refusal(path, f"{path} holds a trained {FILE_NAME}, but no checkpoint to resume it from")
    return content | {"settings": stored}


def progress(path: Path, identity: Identity) -> int:
    """The newest checkpoint of this very run in the folder, or 0. It changes nothing."""
    try:
        return max(stored_steps(path / "checkpoints"), default=0) if match(path, identity) else 0
    except (RunError, OSError):
        return 0


def refusal(path: Path, cause: str, remedy: str = "") -> RunError:
    """Tells the ways on from a folder that cannot be used."""
    way_on = f". To go on from its weights there, add --start-from {shlex.quote(str(path))}"
    return RunError(f"{cause}: {remedy}choose another --out{way_on if weights_metadata(path) else ''}")


def weights_metadata(path: Path) -> dict[str, str]:
    """Empty if the folder's weights are absent or damaged: a checkpoint can replace them."""
    try:
        metadata = read_weights(path / FILE_NAME)[1]
        for name in metadata.keys() & _INPUTS:
            json.loads(metadata[name])  # older files have no checksum
    except (OSError, ValueError):
        return {}
    return metadata


def _from_first_reading(stored: Identity, wanted: Identity) -> tuple[Identity, list[str]]:
    """Such a run does not record how it read its data, but the readers know where they depart from that."""
    settings = stored.settings | {name: wanted.settings.get(name) for name in ("value_range", "ignore_label")}
    reading, corrections = dict(stored.reading), list(wanted.notes.corrections)
    counts = {len(json.loads(run.reading.get("classes", "[]"))) for run in (stored, wanted)}
    if reading.get("model") == "unet" and len(counts) == 1:
        reading["classes"] = wanted.reading["classes"]  # it named a colour by its brightness
    if settings.get("data") != wanted.settings["data"] and wanted.notes.skipped:
        corrections.append(f"these are skipped: {wanted.notes.list_skipped()}")
    return Identity(settings, reading, stored.notes), [f"as the data is now read, {x}" for x in corrections]


def _changes(stored: Identity, wanted: Identity) -> list[str]:
    changes = []
    for name, now in wanted.settings.items():
        # A flag that did not exist when the run began is absent, which equals one that was not given.
        was, now = ("not given" if x is None or x is False else x for x in (stored.settings.get(name), now))
        if was != now and (name, now) != ("decay_steps", "not given"):
            flag = name if name == "model" else spelled(name)
            changes.append("the data differs" if name == "data" else f"{flag} was {was}, and is now {now}")
    for name in _INPUTS:
        was, now = stored.reading.get(name), wanted.reading[name]
        if was and was != now and stored.reading.get("model") == wanted.reading["model"]:
            changes.append(f"its {name} changed from {_brief(was)} to {_brief(now)}")
    return changes


def _brief(text: str) -> str:
    """A long JSON list by its ends and its length."""
    text = json.dumps(json.loads(text), ensure_ascii=False)
    items = text.strip("[]").split(", ")
    if len(items) <= 8:
        return text
    return f"[{', '.join([*items[:3], '...', *items[-3:]])}] ({len(items)} in all)"
