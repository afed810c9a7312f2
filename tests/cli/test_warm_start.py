"""What `--start-from` takes over."""

import jax
import numpy as np
import pytest

from data_files import stored
from handgrad.cli.errors import RunError
from handgrad.cli.train.warm_start import take_over
from handgrad.models import resnet, unet

SMALL = {unet: {"width": 2, "depth": 1}, resnet: {"depth": 10, "width": 2, "in_channels": 1}}


def weights(path, module, outputs, metadata=None, **options):
    options["out_channels" if module is unet else "num_classes"] = outputs
    return stored(path, module, metadata, **SMALL[module], **options)


@pytest.mark.parametrize(("module", "head"), [(resnet, "fc"), (unet, "head")])
@pytest.mark.parametrize("classes", ["bcd", "cab", "abcd", "xyz", "abc"])
def test_a_class_keeps_its_own_row_or_starts_anew(tmp_path, module, head, classes):
    fresh = jax.tree.map(np.zeros_like, weights(tmp_path / "fresh", module, len(classes)))
    old, _ = weights(tmp_path / "old", module, 3, {"classes": list("abc")})
    start = take_over(tmp_path / "old", *fresh, list(classes), 1)
    for name, x in old.items():
        is_head = name.startswith(head)
        rows = [x["abc".index(c)] if c in "abc" else 0 * x[0] for c in classes] if is_head else x
        np.testing.assert_array_equal(start.params[name], rows)
    others = ", ".join(name for name in classes if name not in "abc")
    assert (f"Classes that start anew: {others}" in start.remarks) == bool(others)


def test_the_mean_is_kept_only_for_as_many_channels(tmp_path):
    fresh = weights(tmp_path / "old", unet, 1, {"shape": [8, 8, 1], "mean": [0.2], "std": [0.1]})
    assert take_over(tmp_path / "old", *fresh, ["a", "b"], 1).normalisation == [(0.2,), (0.1,)]
    colour = weights(tmp_path / "colour", unet, 1, in_channels=3)
    assert take_over(tmp_path / "old", *colour, ["a", "b"], 3).normalisation is None


@pytest.mark.parametrize(("was", "now"), [(3, 2), (2, 3)])
def test_weights_for_another_number_of_axes_are_refused(tmp_path, was, now):
    weights(tmp_path / "old", unet, 1, rank=was)
    with pytest.raises(RunError, match=f"holds a {was}-D model, and this data needs a {now}-D one"):
        take_over(tmp_path / "old", *weights(tmp_path / "fresh", unet, 1, rank=now), ["a", "b"], 1)
