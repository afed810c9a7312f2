"""The options of a training run."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Settings:
    """One field per flag. `None` leaves the choice to the data or the machine."""

    model: str
    data: Path | None
    out: Path
    steps: int
    batch_size: int
    seed: int
    learning_rate: float
    decay_steps: int | None
    dtype: str
    checkpoint_every: int
    eval_every: int
    image_size: int | None
    channels: int | None
    value_range: tuple[float, float] | None
    flip: bool
    width: int | None
    start_from: Path | None
    options: dict[str, Any]  # the flags that tasks declare, by name
    devices: int | None
    no_sync: bool
    coordinator: str | None
    num_processes: int | None
    process_id: int | None
    detect_cluster: bool

    @property
    def stays_on_this_host(self) -> bool:
        return (self.coordinator or "").startswith(("127.", "localhost:", "[::1]:"))

    def identity(self) -> dict[str, object]:
        """The options that decide the losses, which a resumed run must repeat."""
        names = "model seed batch_size learning_rate decay_steps dtype image_size flip width no_sync"
        start = {"start_from": self.start_from and str(self.start_from)}
        reading = {
            "value_range": self.value_range and list(self.value_range),
            "channels": self.channels if self.channels in (1, 3) else None,  # more only confirm an array's
        }
        return {name: getattr(self, name) for name in names.split()} | start | reading | self.options
