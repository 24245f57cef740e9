"""Kernels that crash, hang or corrupt the heap are failures like any other."""

import ctypes
import os
import time
from pathlib import Path

import psutil
import pytest
import torch

import ulpcheck
from tests.helpers import verify
from tests.props.kernel.test_memory_checks import softmax_with
from ulpcheck.props import operators
from ulpcheck.props.cases.case import Recipe, TensorRecipe, build
from ulpcheck.props.kernel import devices, local
from ulpcheck.props.kernel.outcome import Conditions
from ulpcheck.props.kernel.signature import bind
from ulpcheck.props.records import casefiles
from ulpcheck.props.search.examiner import Examiner
from ulpcheck.props.verdicts.known import KnownFault

SOFTMAX = operators.find("softmax")


def when_wide(action):
    def fault(given, result):
        if given.shape[-1] >= 6:
            action()
        return result

    return fault


def failure_of(kernel, **settings):
    with pytest.raises(ulpcheck.Failure) as raised:
        verify("softmax", kernel, isolate=True, layouts="contiguous", **settings)
    return raised.value


def case_of(width):
    tensors = dict.fromkeys(["input", "grad_output"], TensorRecipe((2, width), "float32", (1,)))
    return build(SOFTMAX, Recipe("softmax", tensors, {"dim": -1, "masked_rows": "nan"}, "float32", 0))


def examined(kernel, widths):
    with Examiner(bind(SOFTMAX, kernel), Conditions(isolate=True)) as examiner:
        return [examiner.examine(case_of(width))[-1] for width in widths]


def test_a_correct_closure_passes_in_another_process(capsys):
    parent = os.getpid()

    def kernel(x):
        assert os.getpid() != parent
        print("from the kernel")
        return x.softmax(-1)

    report = verify("softmax", kernel, isolate=True, shape=(2, 3), layouts="contiguous", examples=0)
    assert report.cases > 5
    assert "from the kernel" in capsys.readouterr().out
    assert not Path(os.environ["ULPCHECK_DIR"]).exists()


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("direction", "action", "cause", "words"),
    [
        ("forward", lambda: ctypes.string_at(0), "crash", "forward was killed by SIGSEGV"),
        ("backward", os.abort, "crash", "backward was killed by SIGABRT"),
        (
            "backward",
            lambda: time.sleep(600),
            "hang",
            "backward did not return in 3 s (at test_isolation.py:",
        ),
    ],
)
def test_a_death_is_shrunk_and_replays(direction, action, cause, words):
    kernel = softmax_with(**{direction: when_wide(action)})
    failure = failure_of(kernel, timeout=3 if cause == "hang" else 60, shape=(range(1, 3), range(1, 13)))
    assert words in str(failure)
    replayed = ulpcheck.replay(failure.path if cause == "hang" else failure.token, kernel)
    assert [problem[:2] for problem in replayed.problems] == [(cause, direction)]
    assert replayed.case.tensors["input"].shape == (1, 6)


def test_the_case_is_on_disk_during_its_call():
    def kernel(x):
        (path,) = Path(os.environ["ULPCHECK_DIR"]).glob("running-*.npz")
        return (
            torch.from_numpy(casefiles.load(path, operators.find).case.tensors["input"]).softmax(-1) + 0 * x
        )

    with Examiner(bind(SOFTMAX, kernel), Conditions(isolate=True)) as examiner:
        for width in (3, 4):
            assert examiner.examine(case_of(width))[-1].scores["output"].ratio < 1


def test_a_case_that_is_known_to_risk_a_crash_ends_its_worker_even_if_it_passes(capsys):
    def kernel(x):
        print(os.getpid())
        return x.softmax(-1)

    fault = KnownFault("overrun", "", ["softmax"], ["forward"], ["*"], ["crash"], when={"input.width": 7})
    with Examiner(bind(SOFTMAX, kernel), Conditions(isolate=True), [fault]) as examiner:
        served = []
        for width in (6, 7, 8):
            assert examiner.examine(case_of(width))[-1].verdict == "pass"
            served.append(capsys.readouterr().out.split()[-1])
    assert served[0] == served[1] != served[2]


def test_a_later_death_is_blamed_on_the_case_that_caused_it():
    damage = []

    def kernel(x):
        if damage:
            os.abort()
        damage.extend([True] * (x.shape[-1] == 7))
        return x.softmax(-1)

    *innocent, last = examined(kernel, [2, 3, 4, 5, 7, 6])
    assert [each.verdict for each in innocent] == ["pass"] * 5
    assert last.case.tensors["input"].shape == (2, 7)
    assert "when the case was run again, forward was killed" in last.problems[0].message


def test_a_death_that_no_one_case_repeats_is_still_a_failure():
    widths = set()

    def kernel(x):
        widths.add(x.shape[-1])
        return os.abort() if len(widths) == 3 else x.softmax(-1)

    (problem,) = examined(kernel, [2, 3, 4])[-1].problems
    assert problem.cause == "crash"
    assert "did not recur in a fresh worker" in problem.message


def raising_after(should_break):
    """Breaks ulpcheck's own code, as an overrun can."""

    def kernel(x):
        if should_break(x.shape[-1]):
            local.internals = None
        return x.softmax(-1)

    return kernel


def test_an_exception_from_a_used_worker_is_a_crash():
    widths = set()
    kernel = raising_after(lambda width: widths.add(width) or len(widths) == 3)
    *_, broken, after = examined(kernel, [2, 3, 4, 5])
    assert [problem.cause for problem in broken.problems] == ["crash"]
    assert "left the worker broken (AttributeError" in broken.problems[0].message
    assert after.verdict == "pass"


def test_an_exception_in_every_fresh_workers_second_call_is_a_crash():
    calls = []
    (judgement,) = examined(raising_after(lambda _: calls.append(0) or len(calls) > 2), [2])  # past the probe
    assert "left the worker broken (AttributeError" in judgement.problems[0].message


def test_an_exception_that_does_not_recur_is_a_crash(tmp_path):
    marker = tmp_path / "raised"
    (judgement,) = examined(raising_after(lambda _: not marker.exists() and not marker.touch()), [2])
    assert [problem.cause for problem in judgement.problems] == ["crash"]


def test_an_exception_in_every_fresh_worker_reaches_the_user():
    with pytest.raises(AttributeError, match="NoneType"):
        examined(raising_after(lambda width: width == 3), [2, 3])


@pytest.mark.skipif(not hasattr(ctypes.CDLL(None), "malloc_trim"), reason="needs glibc's allocator")
def test_real_damage_to_the_heap_shows_in_its_own_case():
    def overrun():
        libc = ctypes.CDLL(None)
        libc.malloc.restype, libc.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
        blocks = [libc.malloc(5000) for _ in range(20)]
        for block in blocks[::2]:
            libc.free(block)
        for block in blocks[::2]:
            ctypes.memset(block - 8, 0x5A, 24)

    (judgement,) = examined(softmax_with(backward=when_wide(overrun)), [6])
    assert [problem[:2] for problem in judgement.problems] == [("crash", "backward")]


def breaks_the_device(x):
    """A sticky error, as far as a CPU can have one."""
    if not devices.is_usable(x.device) or x.shape[-1] == 7:
        devices.is_usable = lambda *arguments: False
        raise RuntimeError("an illegal memory access was encountered")
    return x.softmax(-1)


def test_a_broken_device_gets_a_new_worker():
    assert [each.verdict for each in examined(breaks_the_device, [7, 4])] == ["fail", "pass"]


def test_a_broken_device_ends_a_run_in_this_process_with_its_failure(monkeypatch):
    monkeypatch.setattr(devices, "is_usable", devices.is_usable)
    with pytest.raises(ulpcheck.Failure, match=r"illegal memory access.*isolate=True"):
        ulpcheck.verify("softmax", breaks_the_device, shape=(2, 7))


def test_a_run_leaves_only_the_shared_supervisor():
    before = set(psutil.Process().children(recursive=True))
    examined(lambda x: x.softmax(-1), [2])
    left = set(psutil.Process().children(recursive=True)) - before
    assert all(each.ppid() == os.getpid() and not each.children() for each in left)


@pytest.mark.thorough
def test_a_notebooks_kernel_is_isolated():
    manager = pytest.importorskip("jupyter_client.manager")
    cell = f"""
import os, sys
sys.path.insert(0, {str(Path(ulpcheck.__file__).parents[1])!r})
import ulpcheck
def kernel(x):
    print("from the worker")
    os.abort()
try:
    ulpcheck.verify("softmax", kernel, isolate=True, shape=(1, 2))
except ulpcheck.Failure as failure:
    print(failure)
"""
    heard = []
    with manager.run_kernel() as client:
        client.execute_interactive(cell, timeout=300, output_hook=lambda m: heard.append(m["content"]))
    text = "".join(each.get("text", "") for each in heard)
    assert "from the worker" in text
    assert "forward was killed by SIGABRT" in text
