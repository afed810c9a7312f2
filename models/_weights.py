"""Weights as safetensors files, on disk or on the Hugging Face hub."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

import jax
import numpy as np
from jax.typing import ArrayLike

from ._extra import needs_train_extra
from ._files import write_atomically
from ._layers import Shape, Tensors, split_state

FILE_NAME = "model.safetensors"
FORMAT_VERSION = 1


def save_weights(
    path: str | os.PathLike[str],
    params: Mapping[str, ArrayLike],
    state: Mapping[str, ArrayLike],
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Writes any model's flat `params` and `state`, shapes and dtypes as they are, to one safetensors file.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     save_weights(f"{folder}/model.safetensors", {"fc.bias": np.ones(3, "float32")}, {})
    ...     os.listdir(folder)
    ['model.safetensors']
    """
    with needs_train_extra("saving weights"):
        import safetensors.numpy

    tensors = {name: np.asarray(x, order="C") for name, x in {**params, **state}.items()}
    header = {**(metadata or {}), "handgrad_format_version": str(FORMAT_VERSION)}
    write_atomically(Path(path), safetensors.numpy.save(tensors, header))


def load_weights(path: str | os.PathLike[str]) -> tuple[Tensors, Tensors]:
    """Returns `(params, state)` from a file that `save_weights` or `handgrad train` wrote.

    Tensors keep their shapes and dtypes. Those named `*.running_mean` and `*.running_var` are the state.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     save_weights(f"{folder}/model.safetensors", {"fc.bias": np.ones(3, "float32")}, {})
    ...     params, state = load_weights(f"{folder}/model.safetensors")
    >>> params["fc.bias"].shape, state
    ((3,), {})
    """
    with needs_train_extra("loading weights"):
        import safetensors

    if not Path(path).is_file():
        raise FileNotFoundError(f"{path}: no such file")
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            version = (file.metadata() or {}).get("handgrad_format_version", str(FORMAT_VERSION))
            if version != str(FORMAT_VERSION):
                cause = f"format version {version}, and this release reads {FORMAT_VERSION}"
                raise ValueError(f"{path} has {cause}: upgrade handgrad")
            names = file.keys()
            tensors = {
                name: file.get_tensor(name) for name in names if not name.endswith("num_batches_tracked")
            }
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"{path} is not a whole safetensors file ({error}); pickles are never opened"
        ) from error
    return split_state(jax.device_put(tensors))


def locate(source: str | os.PathLike[str]) -> Path:
    """The file that a path, a folder or a hub name stands for. Only a hub name touches the network."""
    path = Path(source).expanduser()
    if path.is_dir():
        return path / FILE_NAME
    named_like_a_file = path.suffix.lower() in (".safetensors", ".pt", ".pth", ".bin", ".ckpt")
    is_name = isinstance(source, str) and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source)
    if path.exists() or named_like_a_file or not is_name:
        return path
    with needs_train_extra("downloading weights"):
        import huggingface_hub

    try:
        return Path(huggingface_hub.hf_hub_download(str(source), FILE_NAME))
    except Exception as error:  # the hub client's errors share no base class
        raise OSError(f"{source} is not a file, and the hub gave no {FILE_NAME} for it: {error}") from error


def mismatches(found: Mapping[str, Shape], expected: Mapping[str, Shape]) -> list[str]:
    """One line for each tensor that is missing, misshapen or unexpected."""
    missing = [f"missing: {name} {shape}" for name, shape in expected.items() if name not in found]
    misshapen = [
        f"misshapen: {name} is {found[name]}, expected {shape}"
        for name, shape in expected.items()
        if found.get(name, shape) != shape
    ]
    return missing + misshapen + [f"unexpected: {name}" for name in found if name not in expected]
