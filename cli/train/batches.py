"""Deals examples to devices.

An example and its noise depend on the seed, the step and its place in the global batch, and on nothing
else. So neither the number of devices and processes nor a resume changes what the model sees.
"""

import functools
from collections.abc import Sequence

import numpy as np

from ..data.dataset import Dataset, Split, in_unit_range
from ..data.folders import in_threads
from ..tasks import Batch
from .processes import Team

_ORDER, _TRAINING, _HELD_OUT = range(3)  # independent random streams


class Dealer:
    """Its batches have a leading axis of this process's devices, and hold their examples only."""

    def __init__(self, dataset: Dataset, team: Team, seed: int, noise_size: int, flip: bool) -> None:
        self.dataset, self.team, self.seed, self.noise_size, self.flip = dataset, team, seed, noise_size, flip
        self._has_masks = dataset.train.read(0)[1].ndim > 0
        self._order = functools.lru_cache(2)(self._shuffle)

    def training(self, step: int, size: int) -> Batch:
        """The batch of step `step`, from 0. Epochs follow each other with no short batch between."""
        places = (divmod(step * size + i, self.dataset.train.size) for i in range(size))
        numbers = [self._order(epoch)[offset] for epoch, offset in places]
        return self._deal(self.dataset.train, numbers, size, (_TRAINING, step), self.flip)

    def held_out(self, numbers: Sequence[int], size: int) -> Batch:
        """Padded as a batch of `size` would be. Numbers past the end start again, with other noise."""
        wrapped = [number % self.dataset.held_out.size for number in numbers]
        return self._deal(self.dataset.held_out, wrapped, size, (_HELD_OUT, 0), False, numbers)

    def _shuffle(self, epoch: int) -> np.ndarray:
        return self._random(_ORDER, epoch, 0).permutation(self.dataset.train.size)

    def _random(self, stream: int, step: int, place: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, stream, step, place])

    def _deal(
        self,
        split: Split,
        numbers: Sequence[int],
        size: int,
        stream: tuple[int, int],
        flip: bool,
        noise_places: Sequence[int] | None = None,
    ) -> Batch:
        team, shape = self.team, self.dataset.shape
        lead = (team.local_devices, -(-size // team.devices))
        batch = Batch(
            np.zeros(lead + shape, np.float32),
            np.zeros(lead + (shape[:-1] if self._has_masks else ()), np.int32),
            np.zeros((*lead, self.noise_size), np.float32),
            np.zeros(lead, bool),
        )
        hands = np.array_split(np.arange(len(numbers)), team.devices)[team.index * team.local_devices :]
        slots = {(d, row): int(place) for d in range(lead[0]) for row, place in enumerate(hands[d])}
        wanted = [numbers[place] for place in slots.values()]
        examples = in_threads(split.read, wanted) if split.decodes_files else map(split.read, wanted)
        for (image, target), (slot, place) in zip(examples, slots.items()):
            if flip or self.noise_size:
                random = self._random(*stream, noise_places[place] if noise_places else place)
                batch.noise[slot] = random.standard_normal(self.noise_size)
                if flip and random.random() < 0.5:
                    image, target = image[..., ::-1, :], target[..., ::-1] if self._has_masks else target
            batch.images[slot], batch.targets[slot], batch.mask[slot] = in_unit_range(image), target, True
        return batch
