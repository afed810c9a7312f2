"""Which classes the values in masks stand for."""

from dataclasses import replace

import numpy as np
import pytest

from data_files import MASKS, PIXELS, examples, save, with_palette
from handgrad.cli.data.masks import COLOUR
from handgrad.cli.data.sources import open_dataset
from handgrad.cli.errors import DataError

PLACES = np.arange(16 * 20).reshape(16, 20)


def read(root, masks, as_npz=False, **flags):
    """The data set, and its masks. Each is given twice, to train on and to hold out."""
    image = np.zeros(PLACES.shape, np.uint8)
    if as_npz:
        arrays = {"x": np.array([image] * len(masks)), "y": np.array(masks)}
        np.savez(root := root / "data.npz", **arrays, **{f"{name}_val": x for name, x in arrays.items()})
    for split in () if as_npz else ("train", "val"):
        for i, mask in enumerate(masks):
            save(root / split / "images" / f"{i}.png", image)
            save(root / split / "masks" / f"{i}.png", mask)
    data = open_dataset(root, replace(MASKS, **flags))
    return data, examples(data)[1][: len(masks)]


@pytest.mark.parametrize("as_npz", [False, True])
@pytest.mark.parametrize(
    ("values", "flag", "numbers"),
    [
        *(([*range(n), 255], None, [*range(n), -1]) for n in (2, 21, 40, 150, 230)),
        ([0, 1, 2, 65535], None, [0, 1, 2, -1]),
        ([0, 15, 255], None, [0, 1, -1]),
        ([0, 128, 255], None, [0, 1, 2]),
        ([0, 255], None, [0, 1]),
        ([1, 255], None, [0, 1]),
        (range(0, 256, 5), None, [0] * 26 + [1] * 26),
        (range(0, 256, 5), "none", range(52)),
        ([0, 1, 255], "none", [0, 1, 2]),
        ([0, 128, 255], 128, [0, -1, 1]),
        ([0, 1, 2, 255], 0, [-1, 0, 1, 2]),
        ([(0, 0, 0), (250, 0, 0), (0, 128, 0), (0, 0, 255)], None, [0, 3, 2, 1]),
        ([(0, 0, 0), (200, 0, 0), (255, 255, 255)], None, [0, 1, 2]),
        ([(0, 0, 0), (128, 0, 0), (0, 128, 0), (224, 224, 192)], COLOUR + 0xE0E0C0, [0, 1, 2, -1]),
        ([(i, 0, 0) for i in range(6)], None, range(6)),
        ([(0, 0, i) for i in (0, 1, 2, 255)], None, [0, 1, 2, -1]),
        ([(i, i, i) for i in (0, 1, 2, 255)], None, [0, 1, 2, -1]),
    ],
)
def test_values_become_classes(tmp_path, as_npz, values, flag, numbers):
    values, numbers = np.array(values, np.min_scalar_type(np.max(values))), np.array(numbers)
    data, masks = read(tmp_path, [values[PLACES % len(values)]], as_npz, ignore_label=flag)
    assert len(data.classes) == numbers.max() + 1
    np.testing.assert_array_equal(masks[0], numbers[PLACES % len(values)])
    assert any("left out" in line for line in data.notes.corrections) == (-1 in numbers)


@pytest.mark.parametrize("void", [-1, -100])
def test_a_negative_label_is_ignored(tmp_path, void):
    _, masks = read(tmp_path, [np.array([0, 1, void])[PLACES % 3]], as_npz=True)
    np.testing.assert_array_equal(masks[0], np.array([0, 1, -1])[PLACES % 3])


def test_palettes_that_differ_are_read_by_colour(tmp_path):
    colours, labels = np.array([(0, 0, 0), (0, 0, 200), (200, 0, 0)]), PLACES % 3
    _, masks = read(tmp_path, [with_palette(labels, colours), with_palette(2 - labels, colours[::-1])])
    np.testing.assert_array_equal(masks, [labels] * 2)


def test_a_mask_drawn_in_its_alpha_channel(tmp_path):
    mask = np.zeros((*PLACES.shape, 4), np.uint8)
    mask[3:9, :, 3] = 255
    np.testing.assert_array_equal(read(tmp_path, [mask])[1][0], mask[..., 3] > 0)


@pytest.mark.parametrize("classes", [2, 3, 5])
@pytest.mark.parametrize("channels_first", [False, True])
def test_one_hot_masks_are_not_volumes(tmp_path, classes, channels_first):
    images, labels = np.stack([PIXELS] * 3, -1), PIXELS % classes
    x, y = (np.moveaxis(a, -1, 1) if channels_first else a for a in (images, np.eye(classes)[labels]))
    np.savez(tmp_path / "data.npz", x=x, y=y, x_val=x[:1], y_val=y[:1])
    data = open_dataset(tmp_path / "data.npz", MASKS)
    assert (data.shape, len(data.classes)) == ((8, 12, 3), classes)
    np.testing.assert_array_equal(examples(data)[1][:20], labels)


def test_masks_tell_volumes_from_channels(tmp_path):
    images = np.random.default_rng(0).integers(0, 3, (4, 5, 6, 3), np.uint8)
    for x, y, shape in [
        (images, images[..., 0], (5, 6, 3)),
        (images, images[..., :1], (5, 6, 3)),
        (images, images * 100, (5, 6, 3)),
        (images[..., None], images, (5, 6, 3, 1)),
        (images.swapaxes(1, 3), images.swapaxes(1, 3), (3, 6, 5, 1)),
    ]:
        np.savez(tmp_path / "data.npz", images=x, masks=y)
        assert open_dataset(tmp_path / "data.npz", MASKS).shape == shape
    np.savez(tmp_path / "data.npz", images=images, masks=images)
    with pytest.raises(DataError, match=r"neither one-hot nor colours.*\(N, D, H, W, 1\)"):
        open_dataset(tmp_path / "data.npz", MASKS)
