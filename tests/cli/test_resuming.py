import json
import shutil
import signal
from pathlib import Path

import filelock
import jax
import numpy as np
import pytest
from PIL import Image

from handgrad.cli.data import folders
from handgrad.cli.train import batches, checkpoints
from handgrad.models import load_weights, unet

FIXTURES = Path(__file__).parents[1] / "models" / "fixtures"

# Dies with step 4 logged and its checkpoint written, but not yet renamed into place.
KILL_WHILE_SAVING = """
import os, signal
def kill(event, arguments):
    if event == "os.rename" and os.path.basename(arguments[1]) == "4":
        os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(kill)
"""


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def before_step(monkeypatch, step, change):
    """Passes the batch of that step, counted from 1, through `change`."""
    training = batches.Dealer.training

    def changed(self, index, size):
        batch = training(self, index, size)
        return change(batch) if index + 1 == step else batch

    monkeypatch.setattr(batches.Dealer, "training", changed)


def test_a_run_killed_while_saving_resumes_to_the_same_bits(command, unbroken, tmp_path):
    flags = f"{unbroken.flags} --devices 1 --checkpoint-every 2"
    status, output = command.finish(command.start(flags, tmp_path, KILL_WHILE_SAVING))
    assert status == -signal.SIGKILL, output
    assert len(command.losses(tmp_path)) == 4 and len(list((tmp_path / "checkpoints").glob("4.*"))) == 1
    with (tmp_path / "metrics.jsonl").open("a") as log:
        log.write('{"step": 5, "lo')
    assert command.run(flags, tmp_path) == 0
    assert command.records(tmp_path) == command.records(unbroken.out)
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["6", "8"]


def test_ctrl_c_saves_and_the_run_resumes_on_four_devices(command, unbroken, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        before_step(patch, 3, lambda batch: signal.raise_signal(signal.SIGINT) or batch)
        assert command.run(f"{unbroken.flags} --devices 1", tmp_path) == 130
    stopped = len(command.losses(tmp_path))
    assert stopped < 8 and (tmp_path / "checkpoints" / str(stopped)).is_dir()
    assert command.run(f"{unbroken.flags} --devices 4", tmp_path) == 0
    assert command.losses(tmp_path) == pytest.approx(unbroken.losses, rel=1e-5)


def test_a_non_finite_loss_keeps_the_last_good_checkpoint(command, unbroken, tmp_path, monkeypatch, capsys):
    flags = f"{unbroken.flags} --devices 1 --checkpoint-every 2"
    with monkeypatch.context() as patch:
        before_step(patch, 6, lambda batch: batch._replace(images=batch.images * np.nan))
        assert command.run(flags, tmp_path) == 1
    assert "non-finite (nan) at step 6. The last good checkpoint, of step 4" in capsys.readouterr().err
    assert command.losses(tmp_path) == unbroken.losses[:5]

    # With that checkpoint damaged too, the one before it serves.
    (tmp_path / "checkpoints" / "4" / "manifest.ocdbt").write_bytes(b"")
    assert command.run(flags, tmp_path) == 0
    assert "Resuming from step 2" in capsys.readouterr().out
    assert command.losses(tmp_path) == unbroken.losses


def test_a_broken_file_met_while_streaming_loses_no_step(command, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(folders, "QUICK_PIXELS", 0)
    for i, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (70, 8, 8), np.uint8)):
        Image.fromarray(pixels).save(tmp_path / f"{i:02}.png")
    victim, out = tmp_path / "05.png", tmp_path / "out"
    whole = victim.read_bytes()
    victim.write_bytes(whole[:41] + bytes(20) + whole[61:])
    flags = f"dcgan --width 4 --devices 1 --steps 8 --data {tmp_path}"
    assert command.run(flags, out) == 1
    assert "05.png: broken image" in capsys.readouterr().err
    done = len(command.losses(out))
    victim.write_bytes(whole)
    assert command.run(flags, out) == 0
    assert f"Resuming from step {done}" in capsys.readouterr().out
    assert command.run(flags, out) == 0  # its own pictures, inside --data, are not data


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("--seed 1", "--seed was 0, and is now 1"),
        ("--batch-size 9", "--batch-size"),
        ("--data {}", "data differs"),
    ],
)
def test_a_different_run_is_refused_and_nothing_changes(command, unbroken, tmp_path, capsys, change, message):
    np.savez(tmp_path / "other.npz", images=np.zeros((40, 8, 8), np.uint8))
    before = contents(unbroken.out)
    assert command.run(f"{unbroken.flags} {change.format(tmp_path / 'other.npz')}", unbroken.out) == 1
    assert message in capsys.readouterr().err and contents(unbroken.out) == before


def test_another_programs_results_are_refused(command, unbroken, tmp_path):
    (tmp_path / "model.safetensors").write_bytes(b"precious")
    assert command.run(unbroken.flags, tmp_path) == 1
    assert contents(tmp_path) == {tmp_path / "model.safetensors": b"precious"}


def test_a_folder_in_use_is_refused(command, unbroken, capsys):
    with filelock.FileLock(unbroken.out / ".lock"):
        assert command.run(unbroken.flags, unbroken.out) == 1
    assert "in use" in capsys.readouterr().err


def test_a_finished_run_is_never_rolled_back(command, unbroken, capsys):
    assert command.run(f"{unbroken.flags} --devices 1 --steps 3", unbroken.out) == 0
    assert "already reached step 8" in capsys.readouterr().out
    assert command.losses(unbroken.out) == unbroken.losses


def test_a_later_format_is_refused(command, unbroken, tmp_path, monkeypatch, capsys):
    out = shutil.copytree(unbroken.out, tmp_path / "out")
    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "FORMAT_VERSION", 2)
        checkpoints.Checkpoints(out / "checkpoints").save(9, {})
    assert command.run(unbroken.flags, out) == 1
    assert "format version 2" in capsys.readouterr().err


def test_the_kept_checkpoint_of_format_1_resumes(command, tmp_path):
    """Never regenerate the fixtures: a new format adds its own beside them."""
    out = shutil.copytree(FIXTURES / "run-v1", tmp_path / "out")
    flags = "unet --width 2 --depth 1 --devices 1 --batch-size 4 --learning-rate 1 --steps 5"
    assert command.run(f"{flags} --data {FIXTURES / 'data.npz'}", out) == 0
    expected = json.loads((FIXTURES / "expected-v1.json").read_text())
    assert command.losses(out) == pytest.approx(expected["losses"], rel=1e-5)


def test_the_kept_weights_of_format_1_open():
    params, state = load_weights(FIXTURES / "run-v1" / "model.safetensors")
    x = np.linspace(-1, 1, 15, dtype=np.float32).reshape(1, 3, 5, 1)
    logits, _ = jax.jit(unet.apply, static_argnames="training")(params, state, x, training=False)
    expected = json.loads((FIXTURES / "expected-v1.json").read_text())
    np.testing.assert_allclose(logits.ravel(), expected["logits"], atol=1e-5)
