import numpy as np
import pytest

from handgrad.cli.data.dataset import Request, in_unit_range
from handgrad.cli.data.sources import open_dataset
from handgrad.cli.train.batches import Dealer
from handgrad.cli.train.processes import Team

LABELS, MASKS = Request("labels"), Request("masks")


@pytest.mark.parametrize(("processes", "devices"), [(1, 4), (2, 2), (3, 4)])
def test_batches_do_not_depend_on_the_devices(tiny_data, processes, devices):
    dataset = open_dataset(tiny_data, MASKS)

    def real_rows(processes, devices):
        dealers = [Dealer(dataset, Team(i, processes, devices), 7, 3, True) for i in range(processes)]
        batches = [dealer.training(3, 10) for dealer in dealers]
        return [np.concatenate([batch[field][batch.mask] for batch in batches]) for field in range(3)]

    for rows, expected in zip(real_rows(processes, devices), real_rows(1, 1)):
        assert len(rows) == 10
        np.testing.assert_array_equal(rows, expected)


def test_each_epoch_shows_every_training_example_once_and_no_held_out_one(tiny_data):
    dataset = open_dataset(tiny_data, LABELS)
    dealer = Dealer(dataset, Team(0, 1, 1), 0, 0, False)
    seen = [image.tobytes() for step in range(9) for image in dealer.training(step, 8).images[0]]
    held_out = {in_unit_range(dataset.held_out.read(i)[0]).tobytes() for i in range(4)}
    assert len(set(seen[:36])) == 36 and set(seen[:36]) == set(seen[36:]) and seen[:36] != seen[36:]
    assert not held_out & set(seen)
