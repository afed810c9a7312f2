"""The command's options, and each model's defaults for them."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple


class Defaults(NamedTuple):
    steps: int
    batch_size: int
    learning_rate: float


DEFAULTS = {
    "dcgan": Defaults(2000, 64, 1e-3),
    "unet": Defaults(400, 16, 3e-3),
    "resnet": Defaults(600, 64, 3e-3),
    "mobilenet": Defaults(600, 64, 3e-3),
}
FINE_TUNING_RATE = 2e-4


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
    flip: bool
    width: int | None
    depth: int | None
    groups: int | None
    pretrained: str | None
    freeze_stats: bool
    r1: float | None
    devices: int | None
    no_sync: bool
    coordinator: str | None
    num_processes: int | None
    process_id: int | None
    detect_cluster: bool

    def identity(self) -> dict[str, object]:
        """The options that decide the losses, which a resumed run must repeat."""
        names = "model seed batch_size learning_rate decay_steps dtype image_size channels flip width depth"
        names += " groups pretrained freeze_stats r1 no_sync"
        return {name: getattr(self, name) for name in names.split()}
