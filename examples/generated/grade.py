"""Grades a generated kernel against its problem, and prints the verdict as JSON.

    python grade.py problem.py solution.py --time 300

The problem defines `Model`, `get_inputs()` and `get_init_inputs()`, and the solution defines `ModelNew`. That
needs the problem's parameters, by name or else in order, and must read them in every call. It gets the
problem's shapes and contiguous tensors, but other values, of either sign, in the inputs and the parameters.

Only a worker process imports the solution, so it may hang, crash or change torch's settings. That is no
sandbox: run code that you do not trust in a container.
"""

import argparse
import contextlib
import copy
import importlib.util
import json
import signal
import sys
import time
import warnings
from pathlib import Path

import torch

import ulpcheck

STATUSES = {"pass": 0, "fail": 1, "error": 2, "inconclusive": 3}  # an error is not the solution's


class OutOfTime(BaseException):
    """No Exception, so that nothing takes it for a fault of the reference's."""


def imported(path):
    spec = importlib.util.spec_from_file_location(f"graded_{path.stem}", path)
    if spec is None:
        raise ImportError(f"{path} is not a Python file")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))
    spec.loader.exec_module(module)
    return module


def built(kind, init_inputs, device):
    """After one seed, so that both models get the same random constants."""
    with torch.random.fork_rng(), torch.inference_mode(False):
        torch.manual_seed(0)
        return kind(*copy.deepcopy(init_inputs)).to(device)


class Solution:
    """The `forward` of a copy of the problem's model. It calls ModelNew with the copy's tensors."""

    def __init__(self, holder, path, init_inputs, device):
        self.holder, self.path, self.init_inputs, self.device = holder, path, init_inputs, device
        self.model = None  # until the first call, which is in a worker

    def __call__(self, *inputs):
        try:
            if self.model is None:
                self.model = built(imported(self.path).ModelNew, self.init_inputs, self.device)
            return torch.func.functional_call(self.model, self.tensors(), inputs)
        except (AssertionError, ValueError, NotImplementedError, ulpcheck.Unsupported) as error:
            # ulpcheck would leave out a case that is refused so, but every case here is the problem's.
            raise RuntimeError(f"{type(error).__name__}: {error}") from error

    def tensors(self):
        """The problem's parameters and buffers, by the solution's names."""
        given, own = dict(self.holder.named_parameters()), dict(self.model.named_parameters())
        if len(own) != len(given):
            raise RuntimeError(f"ModelNew has the parameters {list(own)}, and Model has {list(given)}")
        return paired(own, given) | paired(saved_buffers(self.model), saved_buffers(self.holder))


def saved_buffers(model):
    saved = model.state_dict()
    return {name: each for name, each in model.named_buffers() if name in saved}


def paired(own, given):
    """For each of `own`, the tensor of that name, or else the next one of its shape."""
    found = {name: given[name] for name in own if name in given}
    rest = {name: each for name, each in given.items() if name not in own}
    for name in [name for name in own if name not in given]:
        if match := next((key for key, each in rest.items() if each.shape == own[name].shape), None):
            found[name] = rest.pop(match)
    return found


def grade(problem_file, solution_file, device, seconds, backward):
    problem = imported(problem_file)
    torch.manual_seed(0)
    init_inputs = problem.get_init_inputs()
    model = built(problem.Model, init_inputs, device)
    example = tuple(x.to(device) if torch.is_tensor(x) else x for x in problem.get_inputs())
    kernel = copy.deepcopy(model)
    kernel.forward = Solution(kernel, solution_file, init_inputs, device)
    try:
        report = ulpcheck.verify(
            model,
            kernel,
            example=example,
            backward=backward,
            shape="example",
            layouts="contiguous",
            isolate=True,
            timeout=seconds / 3,  # of one call, the first of which imports and compiles
            time=seconds * 2 / 3,
        )
    except ulpcheck.Failure as failure:
        reason, *details = str(failure).partition("\n  replay: ")[0].splitlines()
        return {
            "verdict": "fail",
            "reason": reason.partition("      ")[0],
            "details": [line.strip() for line in details],
            "case_file": str(failure.path),
        }
    except ulpcheck.Inconclusive as doubt:
        reason, *details = str(doubt).splitlines()
        return {"verdict": "inconclusive", "reason": reason, "details": details}
    except (TypeError, ValueError) as error:
        if not str(error).startswith(("the kernel returns", "the kernel's output")):
            raise
        return {"verdict": "fail", "reason": str(error).partition(";")[0]}

    figures = {"cases": report.cases, "error_over_bound": report.ratio, "warnings": report.warnings}
    # ulpcheck only warns of this, since a CUDA graph does it on purpose. The problem's model does not.
    if reused := [each for each in report.warnings if "overwrote" in each]:
        return {"verdict": "fail", "reason": reused[0].partition(";")[0].partition(", so ")[0], **figures}
    # A slow solution must not pass on the few cases that there was time for.
    if late := [each for each in report.warnings if "time ran out" in each]:
        return {"verdict": "inconclusive", "reason": late[0], **figures}
    return {"verdict": "pass", "reason": "every result is within rounding of the exact one", **figures}


@contextlib.contextmanager
def time_limit(seconds):
    def interrupt(*_):
        raise OutOfTime

    before = signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


def main(words=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("problem", type=Path)
    parser.add_argument("solution", type=Path)
    parser.add_argument("--time", type=float, default=300, help="seconds in all; one call may take a third")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--backward", action="store_true", help="judge the gradients too")
    given = parser.parse_args(words)
    if not 0 < given.time < 1e6:
        parser.error("--time must be a number of seconds above 0")

    start = time.monotonic()
    try:
        # Whatever either file prints must not spoil the JSON.
        with time_limit(given.time), contextlib.redirect_stdout(sys.stderr), warnings.catch_warnings():
            warnings.simplefilter("ignore", ulpcheck.UncheckedWarning)
            files = given.problem.absolute(), given.solution.absolute()
            result = grade(*files, given.device, given.time, given.backward)
    except OutOfTime:
        result = {"verdict": "inconclusive", "reason": f"there was no verdict in {given.time:g} s"}
    except Exception as error:
        result = {"verdict": "error", "reason": f"{type(error).__name__}: {error}"}
    print(json.dumps(result | {"seconds": round(time.monotonic() - start, 1)}, indent=1))
    return STATUSES[result["verdict"]]


if __name__ == "__main__":
    sys.exit(main())
