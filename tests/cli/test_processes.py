import socket

import jax
import pytest

DIE_BEFORE_STEP_7 = """
import os, signal
from handgrad.cli.train.batches import Dealer
training = Dealer.training
Dealer.training = lambda self, step, size: (
    os.kill(os.getpid(), signal.SIGKILL) if step == 6 else training(self, step, size)
)
"""


def run_pair(command, flags, out, second_flags="", second_prelude=""):
    """Two processes of two devices. The second one's `--out` shows that it needs no shared disk."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        flags += f" --devices 2 --num-processes 2 --coordinator 127.0.0.1:{probe.getsockname()[1]}"
    first = command.start(f"{flags} --process-id 0", out)
    second = command.start(f"{flags} --process-id 1 {second_flags}", out / "unused", second_prelude)
    return command.finish(first), command.finish(second)


def test_when_one_process_dies_the_other_stops_and_a_restart_matches_one_process(command, unbroken, tmp_path):
    flags = f"{unbroken.flags} --checkpoint-every 2"
    (status, output), _ = run_pair(command, flags, tmp_path, second_prelude=DIE_BEFORE_STEP_7)
    assert status != 0 and "Traceback" not in output, output
    assert 4 <= len(command.losses(tmp_path)) < 8, output

    (status, output), (second_status, second_output) = run_pair(command, flags, tmp_path)
    assert (status, second_status) == (0, 0), output + second_output
    assert "4 cpu devices in 2 processes" in output and "Resuming from step" in output
    for record, expected in zip(command.records(tmp_path), command.records(unbroken.out), strict=True):
        assert record == pytest.approx(expected, rel=1e-4)
    assert not (tmp_path / "unused").exists()


def test_processes_with_different_flags_are_refused(command, unbroken, tmp_path):
    (first, output), (second, second_output) = run_pair(command, unbroken.flags, tmp_path, "--seed 1")
    assert first != 0 and second != 0 and "disagree on seed" in output + second_output


@pytest.mark.parametrize(
    ("flags", "method", "bound"),
    [
        ("--detect-cluster", None, None),
        ("--coordinator 127.0.0.1:9 --num-processes 2 --process-id 0", "deactivate", "127.0.0.1:9"),
    ],
)
def test_a_cluster_is_detected_only_on_request(command, tmp_path, monkeypatch, flags, method, bound):
    calls = []

    def initialize(*_, **options):
        calls.append((options["cluster_detection_method"], options["coordinator_bind_address"]))
        raise ValueError("no cluster")

    monkeypatch.setattr(jax.distributed, "initialize", initialize)
    assert command.run("dcgan --data absent", tmp_path) == 1 and calls == []
    assert command.run(f"dcgan {flags}", tmp_path) == 1 and calls == [(method, bound)]
