"""onnxruntime's CPU operators. Run `pytest examples/outside/onnxruntime_operators.py`.

It needs `pip install onnx onnxruntime`.
"""

from functools import partial

import onnxruntime
import pytest
import torch
from onnx import ValueInfoProto, helper

import ulpcheck


def run(operator, *tensors, **attributes):
    """Runs a model of one node."""
    feeds = {f"x{number}": tensor.numpy() for number, tensor in enumerate(tensors)}
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in feeds.items()
    ]
    node = helper.make_node(operator, feeds, ["y"], **attributes)
    graph = helper.make_graph([node], operator, inputs, [ValueInfoProto(name="y")])
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 23)])
    return torch.from_numpy(onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)[0])


KERNELS = {
    "softmax": lambda x, dim: run("Softmax", x, axis=dim),
    "log_softmax": lambda x, dim: run("LogSoftmax", x, axis=dim),
    "layer_norm": lambda x, weight, bias, eps: run("LayerNormalization", x, weight, bias, epsilon=eps),
    "rms_norm": lambda x, weight, eps: run("RMSNormalization", x, weight, epsilon=eps),
    "instance_norm": lambda x, weight, bias, eps: run("InstanceNormalization", x, weight, bias, epsilon=eps),
    "conv2d": lambda x, weight, bias, groups: run("Conv", x, weight, bias, group=groups),
    "tanh": lambda x: run("Tanh", x),
    "gelu": lambda x, approximate: run("Gelu", x, approximate=approximate),
    "softplus": lambda x: run("Softplus", x),
}

# ONNX has neither gradients nor strides.
verify = partial(ulpcheck.verify, backward=False, layouts="contiguous")
fault = partial(pytest.mark.xfail, raises=ulpcheck.Failure, strict=True)


@pytest.mark.parametrize("operator", KERNELS)
def test_operator(operator):
    verify(operator, KERNELS[operator])


def test_linear():
    verify("linear", lambda x, weight, bias: run("Gemm", x, weight, bias, transB=1), shape=(None, None))


def test_cross_entropy():
    def kernel(x, target, weight, ignore_index, reduction):
        return run(
            "SoftmaxCrossEntropyLoss", x, target, weight, ignore_index=ignore_index, reduction=reduction
        )

    verify("cross_entropy", kernel, shape=(range(1, 100_000), None))  # it refuses an empty batch


@fault(reason="the variance is E[x^2] - mean^2")
def test_group_norm():
    def kernel(x, num_groups, weight, bias, eps):
        return run("GroupNormalization", x, weight, bias, num_groups=num_groups, epsilon=eps)

    verify("group_norm", kernel)


@fault(reason="small results are only accurate to ulps of 1")
def test_sigmoid():
    verify("sigmoid", lambda x: run("Sigmoid", x))
