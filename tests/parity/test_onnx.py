"""Optional: the porting table's recipes, where `onnx` and `onnxruntime` are installed."""

import jax
import pytest

from handgrad import ops
from support import assert_close, normal

onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")


def run(operator, arrays, outputs=1, **attributes):
    inputs, results = {f"in{i}": array for i, array in enumerate(arrays)}, [f"out{i}" for i in range(outputs)]
    typed = [
        [onnx.helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, None) for n in names]
        for names in (inputs, results)
    ]
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node(operator, inputs, results, **attributes)], "test", *typed
    )
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 17)], ir_version=8)
    return onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"]).run(
        None, inputs
    )


@pytest.mark.parametrize(("name", "operator"), [("Conv", ops.conv), ("ConvTranspose", ops.conv_transpose)])
@pytest.mark.parametrize(
    ("theirs", "padding"),
    [
        ({"pads": [0, 1, 2, 1]}, [(0, 2), (1, 1)]),
        ({"auto_pad": "SAME_UPPER"}, "same"),
        ({"auto_pad": "SAME_LOWER"}, "same_lower"),
    ],
)
def test_convolutions(name, operator, theirs, padding):
    arrays = normal(0, (2, 4, 6, 7), (4, 2, 3, 4), 4, dtype="float32")
    extra = {"output_padding": [1, 0]} if name == "ConvTranspose" and "pads" in theirs else {}
    expected = run(name, arrays, strides=[2, 2], group=2, **theirs, **extra)
    assert_close(operator(*arrays, stride=2, groups=2, padding=padding, **extra), expected, 1e-5)


def test_batch_norm():
    x, scale, bias, mean, root = normal(0, (3, 2, 4, 4), 2, 2, 2, 2, dtype="float32")
    expected = run("BatchNormalization", [x, scale, bias, mean, root**2], 3, momentum=0.8, training_mode=1)
    assert_close(ops.batch_norm(x, scale, bias, (mean, root**2), training=True, decay=0.8), expected, 1e-5)


@pytest.mark.parametrize(("name", "activation"), [("none", None), ("silu", jax.nn.silu)])
@pytest.mark.parametrize(("length", "given"), [(20, 2), (20, 4), (2, 3), (1, 4)])
def test_causal_conv_with_state(name, activation, length, given):
    """By ONNX's reference evaluator, since its runtime has no such kernel for a CPU."""
    if not onnx.defs.has("CausalConvWithState"):
        pytest.skip("this ONNX lacks opset 27")
    arrays = normal(0, (2, 6, length), (6, 1, 4), 6, (2, 6, 3), dtype="float32")[:given]
    inputs = dict(zip(["x", "weight", "bias", "state"], arrays))
    node = onnx.helper.make_node("CausalConvWithState", inputs, ["y", "last"], activation=name)
    expected = pytest.importorskip("onnx.reference").ReferenceEvaluator(node).run(None, inputs)
    assert_close(ops.causal_conv(*arrays, activation=activation), expected, 1e-5)
