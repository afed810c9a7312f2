import json
import os
import subprocess
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from jax.experimental.compilation_cache import compilation_cache

from handgrad.cli.main import main
from support import jax_options

jax.devices()  # starts JAX now, or the first `--devices` would fix the count for all later tests


@pytest.fixture(scope="session")
def cache_folder(tmp_path_factory):
    return str(tmp_path_factory.mktemp("compiled"))


@pytest.fixture(scope="session")
def compiling(cache_folder):
    """Many runs here compile the same tiny step, in this process and in others."""
    return {
        "jax_compilation_cache_dir": cache_folder,
        "jax_persistent_cache_min_compile_time_secs": 0.1,
        "jax_disable_most_optimizations": True,
    }


@contextmanager
def configured(options):
    try:
        with jax_options(options):
            compilation_cache.reset_cache()
            yield
    finally:
        compilation_cache.reset_cache()


@pytest.fixture(scope="module", autouse=True)
def compile_little(compiling):
    with configured(compiling):
        yield


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """The command, in this process and in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        capsys.readouterr()
        status = main(list(map(str, arguments)))
        out, err = capsys.readouterr()
        return SimpleNamespace(
            status=status, lines=[json.loads(x) for x in out.splitlines()], out=out, err=err
        )

    return run


@pytest.fixture(scope="session")
def tiny_data(tmp_path_factory):
    """8x8 noise with a bright band, whose row is the label and whose pixels are the mask."""
    random = np.random.default_rng(0)
    labels = np.arange(40) % 2
    masks = np.zeros((40, 8, 8), np.uint8)
    masks[labels == 0, 1:3], masks[labels == 1, 4:8] = 1, 1
    images = (random.integers(0, 100, masks.shape) + 150 * masks).astype(np.uint8)
    path = tmp_path_factory.mktemp("data") / "bands.npz"
    np.savez(path, images=images, labels=labels, masks=masks)
    return path


@pytest.fixture(scope="session")
def command(tiny_data, compiling):
    """`run` trains in this process and `start` in another, on tiny data unless the flags say otherwise."""
    children = []

    def arguments(flags, out):
        model, *rest = flags.split()
        return ["train", model, "--data", str(tiny_data), "--batch-size", "10", "--out", str(out), *rest]

    def start(flags, out, prelude="", **more_environment):
        program = f"import sys\n{prelude}\nfrom handgrad.cli.main import main\nsys.exit(main())"
        environment = os.environ | {name.upper(): str(value) for name, value in compiling.items()}
        child = subprocess.Popen(
            [sys.executable, "-c", program, *arguments(flags, out)],
            env=environment | more_environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        children.append(child)
        return child

    def finish(child):
        output, _ = child.communicate(timeout=300)
        return child.returncode, output

    def records(out):
        return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]

    yield SimpleNamespace(
        run=lambda flags, out: main(arguments(flags, out)),
        start=start,
        finish=finish,
        records=records,
        losses=lambda out: [record["loss"] for record in records(out)],
    )
    for child in children:
        child.kill()
        child.wait()
        child.stdout.close()


@pytest.fixture(scope="session")
def unbroken(command, compiling, tmp_path_factory):
    """A GAN run, which uses both the data order and the noise, for others to be compared with."""
    flags, out = "dcgan --width 4 --flip --steps 8", tmp_path_factory.mktemp("unbroken")
    with configured(compiling):
        assert command.run(f"{flags} --devices 1", out) == 0
    return SimpleNamespace(flags=flags, out=out, losses=command.losses(out))
