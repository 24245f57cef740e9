"""Large cases are judged on the emulated device, and little of them comes to the host."""

import pytest
import torch
import torch.nn.functional as F

import ulpcheck
from tests.cuda_stand_in.device import copied_to_host
from tests.helpers import quick_first, verify
from ulpcheck.props.verdicts.on_device import DeviceScreen

LITTLE = 0.05
IN_FLOAT32 = ulpcheck.Contract().replace(reduced_precision_sums=False)


def randn(*shape, dtype=torch.float32):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator).to("cuda", dtype)


def judged(operator, inputs, outputs):
    """With its message, since that is made from the tensors too."""
    with copied_to_host() as copied:
        judgement = ulpcheck.judge(operator, inputs, outputs)
        str(judgement)
    assert copied.bytes < LITTLE * sum(each.nbytes for each in [*inputs.values(), *outputs.values()])
    return judgement


@pytest.mark.parametrize("rows", quick_first([600, 4096]))
def test_a_large_case_stays_there_and_mpmath_confirms_the_one_element_that_is_wrong(rows):
    x, weight = randn(rows, 1024, dtype=torch.bfloat16), randn(1024, dtype=torch.bfloat16)
    y = F.layer_norm(x.float(), (1024,), weight.float()).bfloat16()
    y[rows - 96, 77] += 0.25
    score = judged("layer_norm", {"input": x, "weight": weight}, {"output": y}).scores["output"]
    assert (score.failing, score.worst.position, score.worst.oracle) == (1, (rows - 96, 77), "mpmath")


def test_gradients_pass_there():
    x, upstream = randn(600, 1000).requires_grad_(), randn(1000, 600).T
    y = x.softmax(-1)
    y.backward(upstream)
    assert judged("softmax", {"input": x, "grad_output": upstream}, {"output": y, "grad_input": x.grad})


@pytest.mark.parametrize(("scale", "verdict"), quick_first([(1 + 2.0**-13, "fail"), (1, "pass")]))
def test_the_typical_error_test_runs_there(scale, verdict):
    x, weight = randn(384, 4608), randn(8, 4608)
    judgement = judged("linear", {"input": x, "weight": weight}, {"output": F.linear(x, weight) * scale})
    score = judgement.scores["output"]
    assert (judgement.verdict, score.failing, score.typical.fails) == (verdict, 0, verdict == "fail")


def test_against_a_reference_only_the_inputs_come_to_the_host_and_once():
    """The trace runs there. This kernel rounds a step that the reference does not, so it needs neighbours."""

    def gated(x, weight):
        return (x.float().sigmoid() @ weight.float()).bfloat16()

    x, weight = randn(2048, 32, dtype=torch.bfloat16), randn(32, 512, dtype=torch.bfloat16)
    y = (x.sigmoid().float() @ weight.float()).bfloat16()
    with copied_to_host() as copied:
        judgement = ulpcheck.judge(gated, {"x": x, "weight": weight}, {"output": y}, contract=IN_FLOAT32)
    assert (judgement.verdict, list(judgement.reordered)) == ("pass", ["output"])
    assert copied.bytes < x.nbytes + weight.nbytes + LITTLE * y.nbytes


def test_a_float64_kernel_is_judged_on_the_host_in_more_precision():
    x = randn(600, 1000, dtype=torch.float64)
    judgement = ulpcheck.judge("relu", {"input": x}, {"output": x.relu()})
    assert judgement.verdict == "pass"
    assert judgement.scores["output"].worst.oracle != "float64"


@pytest.mark.thorough
def test_a_quantisers_codes_stay_there():
    x = randn(256, 4096)
    scales = x.abs().amax(-1, keepdim=True) / 448
    codes = (x / scales).clamp(-448, 448).to(torch.float8_e4m3fn)
    assert judged("quantize", {"input": x}, {"codes": codes, "scales": scales})


@pytest.mark.thorough
def test_verify_screens_a_large_case_there_and_not_a_small_one(monkeypatch):
    lifted, lift = [], DeviceScreen.lift
    monkeypatch.setattr(DeviceScreen, "lift", lambda self, x: lifted.append(x.size) or lift(self, x))
    keywords = {"dtype": "float32", "device": "cuda", "backward": False, "layouts": "contiguous"}
    verify("relu", F.relu, shape=(60, 100), **keywords)
    assert not lifted
    verify("relu", F.relu, shape=(600, 1000), **keywords)
    assert max(lifted) == 600 * 1000
