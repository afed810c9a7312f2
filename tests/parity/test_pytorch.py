import functools

import numpy as np
import pytest

from handgrad import ops
from rivals import assert_parity
from support import assert_close, normal

torch = pytest.importorskip("torch")
F = torch.nn.functional
pytestmark = pytest.mark.usefixtures("x64")
compare = functools.partial(
    assert_parity, tensor=lambda a: torch.tensor(a, requires_grad=True), grad=torch.autograd.grad
)


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("groups", [1, 2, 4])
@pytest.mark.parametrize("transposed", [False, True])
def test_convolutions(rank, groups, transposed):
    options = {
        "stride": (2, 1, 3)[:rank],
        "padding": (1, 2, 0)[:rank],
        "dilation": (2, 1, 1)[:rank],
        "groups": groups,
    }
    options |= {"output_padding": (1, 0, 2)[:rank]} if transposed else {}
    name = "conv_transpose" if transposed else "conv"
    arrays = normal(0, (2, 4, *(6, 5, 4)[:rank]), (4, 4 // groups, *(3, 4, 2)[:rank]), 4)
    compare(
        *(functools.partial(f, **options) for f in (getattr(ops, name), getattr(F, f"{name}{rank}d"))), arrays
    )


@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
def test_padding_modes(mode):
    ours = functools.partial(ops.conv, padding=2, padding_mode=mode)
    compare(ours, lambda x, w: F.conv2d(F.pad(x, [2] * 4, mode), w), normal(0, (2, 2, 5, 4), (3, 2, 3, 3)))


@pytest.mark.parametrize("training", [True, False])
def test_batch_norm(training):
    *arrays, mean, root = normal(0, (3, 2, 4, 4), 2, 2, 2, 2)
    stats, running = ops.BatchNormStats(mean, root**2), [torch.tensor(mean), torch.tensor(root**2)]
    ours = functools.partial(ops.batch_norm, stats=stats, training=training, decay=1 - 0.3, unbiased=True)
    compare(
        lambda *a: ours(*a)[0], lambda x, *affine: F.batch_norm(x, *running, *affine, training, 0.3), arrays
    )
    assert_close(ours(*arrays)[1], [tensor.numpy() for tensor in running])


@pytest.mark.parametrize("name", ["binary_cross_entropy", "binary_cross_entropy_with_logits"])
@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_cross_entropy(name, reduction):
    *arrays, weight = np.random.default_rng(0).uniform(0.05, 0.95, (3, 4, 3))
    weights = {"weight": weight} | ({"pos_weight": 3 * weight[0]} if "logits" in name else {})
    tensors = {key: torch.tensor(value) for key, value in weights.items()}
    ours = functools.partial(getattr(ops, name), reduction=reduction, **weights)
    compare(ours, functools.partial(getattr(F, name), reduction=reduction, **tensors), arrays)


def test_group_and_instance_norm():
    arrays = normal(0, (2, 6, 3, 2, 2), 6, 6)
    compare(
        lambda x, *a: ops.group_norm(x, 2, *a, eps=0.1), lambda x, *a: F.group_norm(x, 2, *a, 0.1), arrays
    )
    compare(ops.instance_norm, lambda x, *a: F.instance_norm(x, None, None, *a), arrays)
