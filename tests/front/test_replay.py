"""Replaying a failure: in Python, by the command that its message gives, and as a script."""

import functools
import itertools
import os
import runpy
import shlex
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

import ulpcheck
from tests.front import kernels
from tests.front.conftest import KERNELS, cli, failure, refused
from tests.helpers import BRIEF, verify
from ulpcheck.props.cases.case import build
from ulpcheck.props.kernel import devices
from ulpcheck.props.process.torch_state import PICKING_KERNELS, current, switched
from ulpcheck.props.records import casefiles, tokens
from ulpcheck.props.search.boundary import boundary_draws
from ulpcheck.props.search.examiner import Examiner
from ulpcheck.runs import audit, corpus
from ulpcheck.tools import replay


def script_status(path):
    """Runs it here, and then undoes its settings."""
    with switched(**current(PICKING_KERNELS)):
        try:
            runpy.run_path(str(path))
        except SystemExit as end:
            return end.code


@pytest.fixture
def found():
    return failure("softmax", kernels.ignores_strides, layouts=["sliced"])


@pytest.fixture
def from_a_gpu(found, tmp_path):
    """A token and a case file as a machine with a GPU that this one lacks would have written them."""
    recording = corpus.opened(found.path)
    contract = devices.resolved(ulpcheck.Contract(), torch.device("cuda"))
    conditions = replace(recording.conditions, device="cuda:99", contract=contract)
    casefiles.save(tmp_path / "gpu.npz", replace(recording, conditions=conditions))
    return tokens.encode(recording.case.recipe, conditions), tmp_path / "gpu.npz"


def test_the_token_and_the_file_replay_the_same_failure(found):
    handles = [found.token, f" {found.token[:30]}\n{found.token[30:]}", found.path, str(found.path)]
    ratios = {ulpcheck.replay(each, kernels.ignores_strides).ratio for each in handles}
    assert ratios == {found.report.failures[0].judgement.ratio}
    assert ulpcheck.replay(found.token, kernels.right).verdict == "pass"
    assert ulpcheck.replay(found.token).verdict == "pass"


def test_a_replay_keeps_the_contract_and_what_was_fixed():
    keywords = {"contract": "strict", "fixed": {"dim": 0}, "backward": False, "mutates": ["input"]}
    token = failure("softmax", lambda x: kernels.overwrites(x) * 2, **keywords).token
    judgement = ulpcheck.replay(token, lambda x: kernels.overwrites(x.transpose(0, -1)).transpose(0, -1))
    assert (judgement.verdict, judgement.contract.name) == ("pass", "strict")


def test_a_kernel_that_cannot_take_the_case_is_misuse():
    token = failure("softmax", lambda x, dim: kernels.right(x), shape=(2, 3), examples=20).token
    with pytest.raises(TypeError, match="dim="):
        ulpcheck.replay(token, kernels.scaled)
    with pytest.raises(TypeError, match="no gradient"):
        ulpcheck.replay(token, lambda x, dim: kernels.right(x, dim).detach())


def test_a_gpus_case_replays_on_the_cpu_and_its_file_is_judged_without_it(from_a_gpu):
    token, path = from_a_gpu
    assert "--device cpu" in refused("replay", token)
    assert cli("replay", token, "--device", "cpu", "--kernel", f"{KERNELS}:ignores_strides").status == 1
    assert not ulpcheck.replay(path, device="cpu").contract.truncating_sums
    assert cli("judge", path).status == 1
    assert "cuda:99" in cli("show", token).out
    assert "device = 'cuda:99'" in cli("repro", token).out


def test_on_another_device_only_the_users_own_switches_stay():
    contract = devices.resolved(ulpcheck.Contract().replace(tf32_matmul=True), torch.device("cpu"))
    moved = replay.moved(replay.Conditions(contract), "cuda").contract
    assert (moved.tf32_matmul, contract.truncating_sums, moved.truncating_sums) == (True, False, True)


@pytest.mark.parametrize("kernel", [kernels.scaled, kernels.Scaled.apply])
def test_the_printed_command_replays(kernel):
    command = shlex.split(failure("softmax", kernel, backward=False).report.failures[0].command)
    assert command[:2] == ["ulpcheck", "replay"]
    assert cli(*command[1:]).status == 1


@pytest.mark.parametrize("kernel", [lambda x: kernels.scaled(x), functools.partial(kernels.scaled)])
def test_a_kernel_with_no_name_is_replayed_from_python(kernel):
    command = failure("softmax", kernel).report.failures[0].command
    assert eval(command, {"ulpcheck": ulpcheck, "kernel": kernel}).verdict == "fail"


@pytest.mark.parametrize("guard", ["if __name__ == '__main__':", "if True:"])
def test_a_scripts_kernel_is_named_by_its_file_unless_importing_would_run_it(guard, tmp_path, monkeypatch):
    path = tmp_path / "my $HOME; dir" / f"script{len(guard)}.py"
    path.parent.mkdir()
    path.write_text(
        f"import ulpcheck\nkernel = lambda x: x.exp()\n{guard}\n ulpcheck.verify('softmax', kernel)"
    )
    monkeypatch.setattr(sys, "path", list(sys.path))
    with pytest.raises(ulpcheck.Failure) as raised:
        runpy.run_path(str(path), run_name="__main__")
    command = raised.value.report.failures[0].command
    if "__main__" in guard:
        assert shlex.split(command)[-1] == f"{path.relative_to(tmp_path)}:kernel"
        assert cli(*shlex.split(command)[1:]).status == 1
    else:
        assert command.startswith("ulpcheck.replay(")


def test_show_explains_a_token_and_a_file(found):
    of_token, of_file = cli("show", found.token).out, cli("show", found.path, "--facts").out
    assert all(words in of_token for words in ("softmax", "float32", "sliced layout", "strides"))
    assert all(line in of_file for line in of_token.splitlines() if not line.startswith("kernel"))
    for words in ("ignores_strides", torch.__version__, "wrong", found.token, "input.contiguous = False"):
        assert words in of_file


@pytest.mark.parametrize("handle", ["token", "path"])
def test_a_script_fails_with_the_faulty_kernel_and_passes_with_torchs(found, handle, tmp_path):
    case = getattr(found, handle)
    cli("repro", case, "-o", "mine.py", "--kernel", f"{KERNELS}:ignores_strides")
    assert "pass --kernel" in cli("repro", case, "-o", "torchs.py").err
    assert (script_status("mine.py"), script_status("torchs.py")) == (1, 0)


def test_a_script_shows_an_overwritten_input(capsys):
    token = failure("softmax", kernels.overwrites, BRIEF, backward=False).token
    cli("repro", token, "-o", "script.py", "--kernel", f"{KERNELS}:overwrites")
    assert script_status("script.py") == 1
    assert "input, which should not change: 1 of 1" in capsys.readouterr().out


def test_a_script_holds_large_tensors():
    token = failure("softmax", kernels.scaled, shape=(3, 500), dtype="float64").token
    for name, status in (("scaled", 1), ("right", 0)):
        cli("repro", token, "-o", "script.py", "--kernel", f"{KERNELS}:{name}")
        assert script_status("script.py") == status


def torchs_kernels():
    for job in audit.plan([], None, ["float32"]):
        name = job.space.operator.name
        is_quick = name in ("adamw", "cross_entropy", "batch_norm", "softmax_backward", "concat")
        yield pytest.param(job, id=f"{name}-{job.kernel.name}", marks=[pytest.mark.thorough] * (not is_quick))


@pytest.mark.sampled(2)
@pytest.mark.parametrize("job", list(torchs_kernels()))
def test_a_script_agrees_with_the_verdict_on_torchs_kernel(job, examples):
    job = replace(job, conditions=replace(job.conditions, isolate=False))
    verdicts = []
    for draw in itertools.islice(
        boundary_draws(job.space), 0, 2 if examples < 100 else 120, 1 + examples // 100
    ):
        with Examiner(job.kernel, job.conditions) as examiner:
            judgement = examiner.examine(build(job.space.operator, draw.recipe))[-1]
        if not judgement.outcome.skipped:
            assert cli("repro", tokens.encode(draw.recipe, job.conditions), "-o", "script.py").status == 0
            try:
                status = script_status("script.py")
            except RuntimeError as error:  # the script of a kernel that raises ends in the same error
                if str(error).splitlines()[0] not in str(judgement):
                    raise
                status = 1
            verdicts.append((status, int(judgement.verdict == "fail")))
    if not verdicts:
        pytest.skip("this kernel takes none of the first cases")
    assert all(ours == scripts for scripts, ours in verdicts)


ONLY_TORCH = """
import runpy, sys
for name in ("ulpcheck", "numpy", "hypothesis", "ml_dtypes"):
    sys.modules[name] = None
runpy.run_path("script.py")
"""


@pytest.mark.thorough
def test_a_script_needs_only_torch():
    report = verify("log_softmax", dtype="bfloat16", examples=0)
    if not report.known:
        pytest.skip("this torch does not round log_softmax's sum")
    cli("repro", report.known[0].token, "-o", "script.py")
    ended = subprocess.run([sys.executable, "-c", ONLY_TORCH], capture_output=True, text=True)
    assert (ended.returncode, "elements are wrong" in ended.stdout) == (1, True), ended.stderr


@pytest.mark.thorough
def test_a_token_gives_the_same_bits_with_other_instructions_and_threads():
    token = failure("log_softmax_backward", lambda dy, y: dy, shape=(4, 1000)).token
    elsewhere = os.environ | {"ATEN_CPU_CAPABILITY": "default", "OMP_NUM_THREADS": "3", "PYTHONHASHSEED": "1"}
    shown = subprocess.check_output(
        [sys.executable, "-m", "ulpcheck", "show", token], env=elsewhere, text=True
    )
    assert "sha256" in shown
    assert shown == cli("show", token).out
