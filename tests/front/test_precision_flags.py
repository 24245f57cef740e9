"""The contract follows torch's precision flags, reports record them, and a replay restores them.

No flag changes any arithmetic on most CPUs, so the kernels here do what the flag would allow.
"""

import pytest
import torch
import torch.nn.functional as F

import ulpcheck
from tests.front.conftest import cli, failure
from tests.helpers import verify
from ulpcheck.oracles.contracts import STANDARD, STRICT
from ulpcheck.props.kernel import devices
from ulpcheck.props.process import torch_state
from ulpcheck.props.process.torch_state import SWITCHES, Switch, current, switched
from ulpcheck.props.process.worker import Worker

SMALL = {"backward": False, "examples": 0}


def linear(input, weight):
    return F.linear(input.bfloat16().float(), weight.bfloat16().float())


def conv1d(input, weight):
    return F.conv1d(input.bfloat16().float(), weight.bfloat16().float())


def wrong_when_cut(input):
    return input.relu() + (devices.flags("cpu").get("tf32_matmul") == "bfloat16")


def test_operands_may_be_cut_to_bfloat16_only_while_the_flag_says_so():
    with switched(matmul_precision="medium"):
        report = verify("linear", linear, **SMALL)
        failure("linear", lambda input, weight: 1.05 * linear(input, weight), **SMALL)
        failure("linear", linear, contract="strict", **SMALL)
    assert report.environment["flags"] == {"tf32_matmul": "bfloat16"}
    with switched(matmul_precision="high"):
        failure("linear", linear, **SMALL)


@pytest.mark.skipif(not current(["mkldnn.conv.fp32_precision"]), reason="needs torch 2.9")
def test_convolution_has_a_flag_of_its_own():
    with switched(**{"mkldnn.conv.fp32_precision": "bf16"}):
        verify("conv1d", conv1d, **SMALL)
        failure("linear", linear, **SMALL)


def test_each_way_to_run_a_case_again_has_its_flags():
    before, kernel = torch_state.current(), f"{__name__}:wrong_when_cut"
    with switched(matmul_precision="medium"):
        token = failure("relu", wrong_when_cut, **SMALL).token
    assert ulpcheck.replay(token, wrong_when_cut).verdict == "fail"
    assert cli("flaky", token, "--kernel", kernel, "--repeats", 2).status == 1
    assert torch_state.current() == before
    with switched(matmul_precision="highest"), pytest.raises(SystemExit, match="1"):
        exec(cli("repro", token, "--kernel", kernel).out, {})


def test_an_intel_gpu_follows_onednns_flag(monkeypatch):
    flag = [False]
    monkeypatch.setitem(SWITCHES, "xpu_tf32", Switch(lambda: flag[-1], flag.append))
    off = devices.resolved(STANDARD, torch.device("xpu"))
    with switched(xpu_tf32=True):
        on = devices.resolved(STANDARD, torch.device("xpu"))
        assert devices.flags("cpu") == devices.flags("mps") == {}
    assert (off.tf32_matmul, on.tf32_matmul, on.tf32_convolution) == (False, True, True)
    with devices.flags_of(on, "xpu:0"):
        assert flag[-1]
    assert not flag[-1]


def test_a_replay_on_cuda_has_the_flags_of_its_contract():
    before, cuda = torch_state.current(), torch.device("cuda")
    usual = devices.resolved(STANDARD, cuda)
    fields = ("tf32_matmul", "tf32_convolution", "reduced_precision_sums")
    flipped = usual.replace(name="standard", **{name: not getattr(usual, name) for name in fields})
    with devices.flags_of(flipped, "cuda"):
        assert devices.resolved(STANDARD, cuda) == flipped
    assert torch_state.current() == before
    with devices.flags_of(STRICT, "cuda"):  # it follows no flag, and a flag may be why the kernel failed it
        assert torch_state.current() == before


def test_a_worker_has_every_flag_of_its_parent():
    wanted = {"math_attention_in_half": True, "matmul_precision": "medium", "math_attention": False}
    wanted |= {"bf16_reduced_precision_reduction": False, "bf16_split_k": False}
    wanted = {name: wanted[name] for name in current(wanted)}
    with switched(**wanted), Worker() as worker:
        assert wanted.items() <= torch_state.current().items()
        assert worker.call(torch_state.current, timeout=120) == torch_state.current()
