"""The oracle against torch's own test databases: on their samples, values and gradients agree in float64.

python -m benchmarks.opinfo [--own DTYPE] [NAME ...]

With `--own`, each is its own kernel in that dtype. It must be within its bounds, or else be excused by a
recorded fault of torch's, which is named. One that is excused by none counts as wrong.
Needs expecttest, as the databases do.
"""

import itertools
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db
from torch.utils._python_dispatch import TorchDispatchMode

import ulpcheck
from ulpcheck.errors import MISUSE
from ulpcheck.oracles.contracts import STANDARD
from ulpcheck.oracles.formats import FORMATS
from ulpcheck.props.cases.case import GRADIENT
from ulpcheck.props.kernel.outcome import Conditions
from ulpcheck.props.kernel.signature import bind
from ulpcheck.props.operators import known_faults
from ulpcheck.props.references.trees import flat, flat_results
from ulpcheck.props.verdicts.judge import judge
from ulpcheck.props.verdicts.known import KnownFault
from ulpcheck.props.watching.culprits import Calls

SAMPLES = 8  # of each, spread over all that it has
# Beside the largest element. torch itself has float32 constants here and there, such as hardsigmoid's 1/6.
TOLERANCE = 1e-7
# These return memory that was never written, or draw random numbers under a seed that the database sets.
_NO_ORACLE = ("empty", "new_empty", "resize", "rand", "normal", "uniform", "bernoulli", "multinomial")
_NOT_HERE = (
    "jiterator",
    "sparse",
    "as_strided.partial",
    "nn.Lazy",
)  # a GPU's, or not dense tensors of a known shape


class Sample(NamedTuple):
    function: Callable[..., Any]
    arguments: dict[str, Any]


def operators(dtype: torch.dtype) -> Iterator[tuple[str, Callable[[], list[Sample]]]]:
    def samples(info: Any) -> list[Sample]:
        def call(input: Any, args: Any, kwargs: Any) -> Any:
            return info.op(input, *args, **kwargs)

        found = _spread(info.sample_inputs("cpu", dtype))
        return [
            Sample(call, {"input": each.input, "args": each.args, "kwargs": each.kwargs}) for each in found
        ]

    for info in op_db:
        if info.supports_dtype(dtype, "cpu") and not info.full_name.startswith(_NO_ORACLE + _NOT_HERE):
            yield info.full_name, lambda info=info: samples(info)  # type: ignore[misc]


class _Spread(torch.nn.Module):
    def __init__(self, inner: torch.nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, args: Any, kwargs: Any) -> Any:
        return self.inner(*args, **kwargs)


def modules(dtype: torch.dtype) -> Iterator[tuple[str, Callable[[], list[Sample]]]]:
    def samples(info: Any) -> list[Sample]:
        is_training = "Norm" in info.name
        found = info.module_inputs_func(
            info, device="cpu", dtype=dtype, requires_grad=False, training=is_training
        )
        return [
            Sample(
                _Spread(info.module_cls(*made.args, **made.kwargs)).to(dtype).train(is_training),
                {"args": called.args, "kwargs": called.kwargs},
            )
            for made, called, *_ in ((x.constructor_input, x.forward_input) for x in _spread(found))
            if called is not None
        ]

    for info in [each for each in module_db if not each.name.startswith(_NOT_HERE)]:
        yield info.name, lambda info=info: samples(info)  # type: ignore[misc]


def _spread(samples: Any) -> list[Any]:
    found = list(itertools.islice(samples, 20 * SAMPLES))
    return found[:: -(-len(found) // SAMPLES) or 1]


def _copied(value: Any, tracked: bool) -> Any:
    if isinstance(value, torch.Tensor):
        return value.detach().contiguous().clone().requires_grad_(tracked and value.is_floating_point())
    if isinstance(value, dict):
        return {key: _copied(each, tracked) for key, each in value.items()}
    return type(value)(_copied(each, tracked) for each in value) if type(value) in (list, tuple) else value


def judged(sample: Sample) -> ulpcheck.Judgement | None:
    """torch's results, with their gradients where it has any. None if the sample has nothing to judge."""
    function, tensors = sample.function, flat("", sample.arguments)
    if not any(isinstance(each, torch.Tensor) and each.is_floating_point() for each in tensors.values()):
        return None
    state = (
        {k: v.clone() for k, v in function.state_dict().items()}
        if isinstance(function, torch.nn.Module)
        else {}
    )
    inputs, outputs = _with_any_gradients(sample)
    if isinstance(function, torch.nn.Module):
        function.load_state_dict(state)
    if not any(each.numel() for each in outputs.values()):
        return None
    return ulpcheck.judge(function, _copied(sample.arguments, False) | inputs, outputs)


def _with_any_gradients(sample: Sample) -> tuple[dict[str, Any], dict[str, Any]]:
    try:
        return _results(sample.function, _copied(sample.arguments, True))
    except RuntimeError:
        return _results(sample.function, _copied(sample.arguments, False), has_gradients=False)


def _results(
    function: Any, arguments: Any, has_gradients: bool = True
) -> tuple[dict[str, Any], dict[str, Any]]:
    outputs = {
        name: torch.as_tensor(x, dtype=None if torch.is_tensor(x) else torch.float64)
        for name, x in flat_results(function(**arguments), []).items()
    }
    leaves = flat("", arguments) | (
        dict(function.named_parameters()) if isinstance(function, torch.nn.Module) else {}
    )
    leaves = {name: x for name, x in leaves.items() if isinstance(x, torch.Tensor) and x.requires_grad}
    upstream = {name: torch.randn_like(x) for name, x in outputs.items() if x.requires_grad and has_gradients}
    if upstream:
        ends = [outputs[name] for name in upstream]
        found = torch.autograd.grad(ends, list(leaves.values()), list(upstream.values()), allow_unused=True)
        outputs |= {GRADIENT + name: x for name, x in zip(leaves, found, strict=True) if x is not None}
    return {GRADIENT + name: x for name, x in upstream.items()}, outputs


def disagreement(judgement: ulpcheck.Judgement) -> str | None:
    """At a kink or a tie the bound admits every right answer, and only there is it heeded."""
    formulas = judgement.case.expected(STANDARD)
    for name, got in judgement.outcome.outputs.items():
        ball = formulas[name].evaluate()
        exact, bound = ball.numbers.lower(ball.value), ball.errors
        scale = np.abs(exact[np.isfinite(exact)]).max(initial=1e-3)
        is_coarse = judgement.case.storage.name != "float64"  # it calls for float32 inside
        limit = (
            np.abs(got.astype(float)) * FORMATS[got.dtype.name].unit
            + TOLERANCE * scale
            + np.where(is_coarse | (bound > 1e-6 * scale), 1.001 * bound, 0)
        )
        with np.errstate(all="ignore"):
            is_wrong = ~(np.abs(got - exact) <= limit) & np.isfinite(exact) & np.isfinite(limit)
            is_missed = np.isfinite(got) & ~(np.isfinite(exact) & np.isfinite(limit))
        if is_wrong.any():
            return f"{name} is {got[is_wrong].flat[0]:.9g} in torch, not {exact[is_wrong].flat[0]:.9g}"
        if got.size > 4 and is_missed.all() and judgement.case.direction(name) == "forward":
            return f"no element of {name} is judged"
    return None


def own_failure(judgement: ulpcheck.Judgement) -> str | None:
    return "; ".join(each.message for each in judgement.problems) or None


class _Names(TorchDispatchMode):
    """Of the ATen calls that are made."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.seen: set[str] = set()

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.seen.add(function.overloadpacket.__name__)
        return function(*args, **kwargs or {})


def faults_behind(sample: Sample, judgement: ulpcheck.Judgement) -> list[str]:
    """The recorded faults that account for all that was excused, or else none.

    They are those that a run would name, from judging each call. Some calls cannot be judged alone, so
    failing that, a fault that is recorded under the name of a call will do, and is marked.
    """
    calls = Calls(bind(judgement.case.operator, None), judgement, Conditions())
    shown = [fault for _, checked in calls.wrong for fault in checked.known]
    if _account_for(shown, judgement):
        return calls.known
    with _Names() as names:
        _with_any_gradients(sample)
    named = [
        fault
        for fault in known_faults()
        for name in names.seen
        # A backward call also has the faults of its operator's gradient.
        for each, output in [(name, ""), (name.removesuffix("_backward"), "grad_input")]
        if fault.applies(each, "torch", "cpu") and (each == name or output in fault.outputs)
        if judgement.case.storage.name in fault.when.get("dtype", FORMATS)
    ]
    # The narrowest explanation comes first: a fault with a looser contract, which can be checked.
    for fault in sorted(named, key=lambda each: each.within is None):
        if _account_for([*shown, fault], judgement):
            return [*calls.known, f"{fault.label} (by the call's name)"]
    return []


def _account_for(faults: list[KnownFault], judgement: ulpcheck.Judgement) -> bool:
    """Whether nothing needs an excuse under their looser contracts. One that has none admits anything."""
    if not faults or any(each.within is None for each in faults):
        return bool(faults)
    looser = {key: value for each in faults for key, value in (each.within or {}).items()}
    again = judge(judgement.case, judgement.outcome, judgement.contract.replace(**looser), partial=True)
    return not (again.excused or again.problems)


def verdict(samples: list[Sample], check: Callable[[ulpcheck.Judgement], str | None]) -> tuple[str, str]:
    """ "works" if every sample does; else "known", "partly", "unsupported" or "wrong", with the reason."""
    refusals, agreed, faults = [], 0, set[str]()
    for sample in samples:
        torch.manual_seed(0)
        try:
            judgement = judged(sample)
            if judgement is not None and (reason := judgement.outcome.skipped):
                refusals.append(reason)
            elif judgement is not None and (reason := check(judgement)):
                return "wrong", reason
            elif judgement is not None and judgement.excused and check is own_failure:
                if not (behind := faults_behind(sample, judgement)):
                    return "wrong", f"excused {judgement.excused} by no recorded fault"
                faults.update(behind)
            agreed += judgement is not None and not judgement.outcome.skipped
        except MISUSE as error:
            refusals.append(str(error).partition(";")[0].partition(" (at ")[0])
    if faults:
        return "known", ", ".join(sorted(faults))
    if refusals:
        return "partly" if agreed else "unsupported", refusals[0]
    return "works" if agreed else "empty", ""


def main(words: list[str]) -> int:
    warnings.simplefilter("ignore")
    dtype, names = (getattr(torch, words[1]), words[2:]) if words[:1] == ["--own"] else (torch.float64, words)
    wrong = 0
    for title, entries in (("operators", operators(dtype)), ("modules", modules(dtype))):
        found: dict[str, list[str]] = {}
        for name, samples in entries:
            if name in (names or [name]):
                torch.manual_seed(0)
                try:
                    result, reason = verdict(samples(), own_failure if "--own" in words else disagreement)
                except NotImplementedError as error:  # torch has no kernel for the dtype
                    result, reason = "unsupported", str(error)
                except Exception as error:
                    if names:
                        raise
                    result, reason = "wrong", f"{type(error).__name__}: {error}"
                found.setdefault(result, []).append(name)
                if reason:
                    print(f"{result}: {name}: {reason[:200]}", flush=True)
        print(f"{title}: " + ", ".join(f"{len(each)} {result}" for result, each in sorted(found.items())))
        for result in sorted(found.keys() - {"works", "empty"}):
            print(f"  {result}: {', '.join(found[result])}")
        wrong += len(found.get("wrong", []))
    if "--own" in words:
        print(f"wrong, or excused by no recorded fault: {wrong}")
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
