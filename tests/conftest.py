import os

# The tests need four devices and a CPU's rounding, and their workers must not each claim a GPU's memory.
# Through the environment, this also holds in the processes that they start.
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["OMP_NUM_THREADS"] = "1"  # or NumPy's and PyTorch's idle threads spin against the other workers

import jax
import pytest

from handgrad.ops._core.platform import PerPlatform

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 4)


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture(scope="module", params=["cpu", "gpu", "tpu"])
def platform(request):
    """Runs a test once per platform, with that platform's methods on the CPU."""
    if request.param == "cpu":
        yield "cpu"
        return
    method = PerPlatform.method
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(PerPlatform, "method", lambda self, _, local: method(self, request.param, local))
        jax.clear_caches()
        yield request.param
    jax.clear_caches()


@pytest.fixture(scope="module")
def quick_compiles():
    """For tests of what surrounds the operators, which spend their time compiling tiny programs."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)
