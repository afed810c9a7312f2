"""Opens a stored model: a run's folder, a `.safetensors` file or a hub name, with the files beside it."""

import dataclasses
import json
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..pixels.preprocessing import Preprocessing
from . import _hub_configs
from ._extra import needs_train_extra
from ._layers import Shape, Tensors, split_state
from ._weights import FILE_NAME, read_weights

Source = str | os.PathLike[str]

_KINDS = {
    "generator.0.conv.weight": "dcgan",
    "down.0.conv1.weight": "unet",
    "blocks.0.depthwise.conv.weight": "mobilenet",
}
_FAULTS_LISTED = 24


class Stored(NamedTuple):
    kind: str  # the model's module
    params: Tensors
    state: Tensors
    classes: list[str] | None  # this and the next are `None` if no file gives them
    preprocessing: Preprocessing | None
    faults: str = ""  # why the tensors are not the ResNet that they claim to be
    problem: str | None = None  # Transformers' `problem_type`


def open_stored(source: Source) -> Stored:
    """The tensors are float32, and a ResNet's have timm's names."""
    fetch = _fetcher(source)

    def read_json(name: str) -> _hub_configs.Config:
        path = fetch(name)
        return dict(json.loads(path.read_bytes())) if path else {}

    try:
        described = _hub_configs.describe(read_json)  # first, so that a refusal needs no download
    except NotImplementedError as error:
        able = "handgrad computes plain ResNets and ResNeXts only, such as timm/resnet18.a1_in1k"
        raise ValueError(f"{source} has {error} in its config, and {able}") from None
    except (ValueError, KeyError, TypeError, AttributeError, ArithmeticError) as error:
        raise ValueError(
            f"{source} has a config.json or preprocessor_config.json that cannot be read ({error!r})"
        ) from error
    if (path := fetch(FILE_NAME)) is None:
        raise FileNotFoundError(
            f"{source} holds no {FILE_NAME} (pickles are never opened); {_advice(source)}"
        )
    try:
        tensors, metadata = read_weights(path)
    except ValueError as error:
        raise error if path.suffix == ".safetensors" else ValueError(f"{error}; {_advice(source)}") from None
    tensors = {_hub_configs.timm_name(name): x for name, x in tensors.items()}
    kind = next((kind for name, kind in _KINDS.items() if name in tensors), "resnet")
    faults = _faults({name: x.shape for name, x in tensors.items()}, described) if kind == "resnet" else ""
    if quantised := [name for name, x in tensors.items() if not jnp.issubdtype(x.dtype, jnp.floating)]:
        raise ValueError(f"{source} holds integers, as in {quantised[0]}; quantised weights are not read")
    params, state = split_state(jax.device_put({name: x.astype(np.float32) for name, x in tensors.items()}))

    classes, preprocessing = described.classes, described.preprocessing
    if preprocessing and not faults:  # timm's config keeps its three channels when `in_chans` changes
        shape = (*preprocessing.shape[:2], params["conv1.weight"].shape[1])
        if {len(preprocessing.mean), len(preprocessing.std)} - {1, shape[-1]}:
            raise ValueError(
                f"{source} takes {shape[-1]} channels, but its config has the mean {preprocessing.mean}"
            )
        preprocessing = dataclasses.replace(preprocessing, shape=shape)
    if not preprocessing:
        try:
            classes = json.loads(metadata["classes"]) if "classes" in metadata else classes
            preprocessing = Preprocessing.from_metadata(metadata) if "shape" in metadata else None
        except ValueError as error:
            raise ValueError(f"{path} has metadata that is not JSON ({error})") from error
    return Stored(
        kind, params, state, classes, preprocessing, faults and f"{source} {faults}", described.problem
    )


def open_resnet(source: Source) -> Stored:
    stored = open_stored(source)
    if stored.kind != "resnet" or stored.faults:
        raise ValueError(stored.faults or f"{source} is not a whole ResNet: it is a {stored.kind}")
    return stored


def _fetcher(source: Source) -> Callable[[str], Path | None]:
    """Finds the model's files by name. Only a hub name touches the network."""
    path = Path(source).expanduser()
    if path.is_dir():
        return lambda name: path / name if (path / name).is_file() else None
    if path.is_file():
        # Among several files of weights, a config belongs to the one with the usual name.
        has_config = path.name == FILE_NAME or list(path.parent.glob("*.safetensors")) == [path]
        beside = _fetcher(path.parent)
        return lambda name: path if name == FILE_NAME else beside(name) if has_config else None
    named_like_a_file = path.suffix.lower() in (".safetensors", ".pt", ".pth", ".bin", ".ckpt")
    if named_like_a_file or not (isinstance(source, str) and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source)):
        raise FileNotFoundError(f"{source}: no such file or folder; {_advice(source)}")
    if path.parent.is_dir():  # a mistyped run's name must not leave the machine
        advice = f"for the hub's model of that name, work in a folder that has no {path.parent}/"
        raise FileNotFoundError(f"{source}: no such run in {path.parent}/; {advice}")
    with needs_train_extra("downloading weights"):
        import huggingface_hub
        from huggingface_hub import errors

    def download(name: str) -> Path | None:
        try:
            return Path(huggingface_hub.hf_hub_download(source, name))
        except Exception as error:  # the hub client's errors share no base class
            is_offline = isinstance(error, errors.LocalEntryNotFoundError)
            # Offline, the cache answers with a mark, not a path, for a file that the hub once said it lacks.
            is_absent = is_offline and not isinstance(
                huggingface_hub.try_to_load_from_cache(source, name), str | None
            )
            if is_absent or (isinstance(error, errors.EntryNotFoundError) and not is_offline):
                return None
            cause = f"the hub gave no {name} for it ({type(error).__name__})"
            raise OSError(f"{source} is not a file or folder, and {cause}; {_advice(source)}") from error

    return download


def _advice(source: Source) -> str:
    short = re.fullmatch(r"(resnet(?:18|34|50|101|152))(\.\w+_in1k)?", str(source).lower().replace("-", ""))
    name = f"timm/{short[1]}{short[2] or '.a1_in1k'}" if short else "timm/resnet18.a1_in1k"
    return f"give a run's folder, a .safetensors file, or a whole hub name such as {name}"


def _faults(shapes: Mapping[str, Shape], described: _hub_configs.Description) -> str:
    is_folded = "conv1.bias" in shapes and not any(name.endswith("running_mean") for name in shapes)
    has_head = any(name.startswith("fc.") for name in shapes)
    plans = (architecture.plan(is_folded, has_head) for architecture in described.architectures(shapes))
    faults = min((_mismatches(shapes, plan.shapes) for plan in plans), key=len)
    if not faults:
        return ""
    if sum(fault.startswith("unexpected") for fault in faults) > len(shapes) / 2:
        examples = ", ".join(list(shapes)[:3])
        return f"is not a whole {described.name}: its tensors have other names, such as {examples}"
    more = [f"and {len(faults) - _FAULTS_LISTED} more"] * (len(faults) > _FAULTS_LISTED)
    head = f"is not a whole {described.name}. Beside the closest one:"
    return "\n  ".join([head, *faults[:_FAULTS_LISTED], *more])


def _mismatches(found: Mapping[str, Shape], expected: Mapping[str, Shape]) -> list[str]:
    """One line for each tensor that is missing, misshapen or unexpected."""
    missing = [f"missing: {name} {shape}" for name, shape in expected.items() if name not in found]
    misshapen = [
        f"misshapen: {name} is {found[name]}, expected {shape}"
        for name, shape in expected.items()
        if found.get(name, shape) != shape
    ]
    return missing + misshapen + [f"unexpected: {name}" for name in found if name not in expected]
