"""Sets up devices, and joins the other processes of a run."""

import contextlib
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from ..errors import RunError
from ..settings import Settings

Tree = TypeVar("Tree")

# A process that stays silent for this long ends the run in all the others.
HEARTBEAT_SECONDS = 30


@dataclass(frozen=True)
class Team:
    """This process's place in the run. Process 0 alone reads and writes `--out`."""

    index: int
    processes: int
    local_devices: int

    @property
    def devices(self) -> int:
        return self.processes * self.local_devices

    def from_first(self, tree: Tree) -> Tree:
        """Process 0's arrays, in every process."""
        return tree if self.processes == 1 else multihost_utils.broadcast_one_to_all(tree)

    def require_same(self, facts: dict[str, object]) -> None:
        if self.processes > 1:
            sums = np.array([zlib.crc32(repr(value).encode()) for value in facts.values()], np.uint32)
            gather = jax.pmap(lambda row: jax.lax.all_gather(row, "devices"), "devices", out_axes=None)
            differs = np.any(np.asarray(gather(np.tile(sums, (self.local_devices, 1)))) != sums, axis=0)
            if differs.any():
                names = ", ".join(name.replace("_", "-") for name, flag in zip(facts, differs) if flag)
                raise RunError(f"the processes disagree on {names}: give each the same flags and data")

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Explains a collective that failed, as it does when another process dies."""
        try:
            yield
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            if self.processes == 1 or not any(word in str(error).lower() for word in ("gloo", "nccl")):
                raise
            raise RunError(
                f"lost touch with another process; start them all again to resume ({error})"
            ) from error


def join(settings: Settings) -> Team:
    if settings.devices:
        with contextlib.suppress(RuntimeError):  # JAX has started, as in a notebook: use the devices it has
            jax.config.update("jax_num_cpu_devices", settings.devices)
    if settings.coordinator or settings.detect_cluster:
        _connect(settings)
    available, processes = jax.local_device_count(), jax.process_count()
    wanted = settings.devices or available
    if wanted > available or (wanted < available and processes > 1):
        backend = jax.default_backend()
        advice = (
            "JAX started before the flag was read"
            if backend == "cpu"
            else "JAX_PLATFORMS=cpu gives virtual ones"
        )
        raise RunError(f"--devices is {wanted}, but this process has {available} ({backend}); {advice}")
    if jax.device_count() != available * processes:
        raise RunError("the processes have different numbers of devices: give each the same --devices")
    return Team(jax.process_index(), processes, wanted)


def _connect(settings: Settings) -> None:
    # JAX would listen on every interface, even for a run that stays on this machine.
    is_loopback = (settings.coordinator or "").startswith(("127.", "localhost:", "[::1]:"))
    try:
        jax.distributed.initialize(
            settings.coordinator,
            settings.num_processes,
            settings.process_id,
            cluster_detection_method=None if settings.detect_cluster else "deactivate",
            coordinator_bind_address=settings.coordinator if is_loopback else None,
            heartbeat_timeout_seconds=HEARTBEAT_SECONDS,
        )
    except (ValueError, RuntimeError) as error:
        raise RunError(f"could not join the other processes: {error}") from error
    if jax.default_backend() == "cpu":
        # On JAX 0.12, a collective deadlocks unless all processes compiled the very same text. A program
        # from the cache differs, and so does one traced from another script or install folder.
        jax.config.update("jax_traceback_in_locations_limit", 0)
        jax.config.update("jax_enable_compilation_cache", False)
