"""Checkpoints, through Orbax. One process writes them, as whole arrays that any device count can load."""

import shutil
import sys
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from ..errors import RunError

FORMAT_VERSION = 1
_KEPT = 2


class Checkpoints:
    """A folder per step. Orbax writes under another name and then renames, so each is whole or absent."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder.resolve()
        me = jax.process_index()
        alone = ocp.options.MultiprocessingOptions(primary_host=me, active_processes={me})
        handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone)
        self._orbax = ocp.Checkpointer(handler, multiprocessing_options=alone)

    def steps(self) -> list[int]:
        return sorted(int(path.name) for path in self._folder.glob("*") if path.name.isdecimal())

    def save(self, step: int, tree: Any) -> None:
        self._folder.mkdir(exist_ok=True)
        for leftover in self._folder.glob("*.orbax-checkpoint-tmp*"):
            shutil.rmtree(leftover)
        content = {"format_version": np.array(FORMAT_VERSION), **_by_name(tree)}
        try:
            self._orbax.save(self._folder / str(step), content)
        except ValueError as error:  # as TensorStore reports a full disk
            raise RunError(f"could not write a checkpoint in {self._folder}: {error}") from error
        for old in self.steps()[:-_KEPT]:
            # Renamed first, so that a kill leaves no half of a checkpoint under a step's name.
            shutil.rmtree((self._folder / str(old)).rename(self._folder / f"{old}.orbax-checkpoint-tmp"))

    def restore(self, like: Any) -> tuple[int, Any]:
        """The newest readable step and its tree, or `(0, like)` if there is no checkpoint."""
        damaged: dict[Path, Exception] = {}
        for step in reversed(self.steps()):
            path = self._folder / str(step)
            try:
                tree = self._read(path, like)
            except RunError:
                raise
            except Exception as error:  # Orbax's and TensorStore's errors share no base class
                damaged[path] = error
                continue
            for path in damaged:
                aside = path.with_name(f"{path.name}.damaged")
                shutil.rmtree(aside, ignore_errors=True)
                print(f"{path} is damaged, and is now {path.rename(aside).name}", file=sys.stderr)
            return step, tree
        for path, cause in damaged.items():
            raise RunError(f"{path} is damaged, and no earlier checkpoint can be read: {str(cause)[:300]}")
        return 0, like

    def _read(self, path: Path, like: Any) -> Any:
        content = self._orbax.restore(path)
        if (version := int(content["format_version"])) != FORMAT_VERSION:
            raise RunError(f"{path} has format version {version}, and this release reads {FORMAT_VERSION}")
        expected = _by_name(like)
        for name, leaf in expected.items():
            if np.shape(content[name]) != leaf.shape:
                raise RunError(
                    f"{path} is of another model: {name} is {content[name].shape}, not {leaf.shape}"
                )
        return jax.tree.unflatten(jax.tree.structure(like), [content[name] for name in expected])


def _by_name(tree: Any) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}
