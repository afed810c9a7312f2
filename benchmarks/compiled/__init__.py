"""Compiles for an H100 or a TPU v5e on a machine that has neither, and counts what the program does.

Importing this package sets up the environment that both compilers need, so import it before JAX.
"""

import os

os.environ |= {
    "JAX_PLATFORMS": "cpu",
    "XLA_FLAGS": os.environ.get("XLA_FLAGS", "") + " --xla_gpu_autotune_level=0",  # there is nothing to time
    "TPU_SKIP_MDS_QUERY": "1",  # or libtpu asks a cloud's metadata server about its host
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",  # no chip is claimed, so processes need not take turns
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TF_CPP_MIN_LOG_LEVEL": "3",
}
