"""One call of a kernel that uses `@triton.autotune`, in which the case chooses each config, and no timing.

A case lists the configs that it prefers. Each launch takes the first of those that the tuner could have
chosen: one that pruning leaves, and that the device has the resources for.
"""

import copy
import inspect
import math
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

from ulpcheck.props.cases.case import Case
from ulpcheck.props.process.internals import TUNING

_LEAST_BLOCK = 4  # smaller integers are flags and counts of splits, and small cases lie around them anyway
# The errors for which the autotuner passes over a config.
_SKIPPED = ("OutOfResources", "CompileTimeAssertionFailure", "PTXASError")


@dataclass
class Tuning:
    """What the tuners of one call did. A config goes by its name, as "matmul(BLOCK=64, num_warps=4)"."""

    blocks: dict[str, list[int]] = field(default_factory=dict)  # of all their configs: what may be a block
    offered: list[str] = field(default_factory=list)  # those that pruning left
    unfit: dict[str, str] = field(default_factory=dict)  # those that could not launch, and why
    ran: list[str] = field(default_factory=list)


def config_name(tuner: Any, config: Any) -> str:
    function = tuner.fn
    while hasattr(function, "fn"):
        function = function.fn
    settings = [
        f"{key}={getattr(value, '__name__', value)}"
        for key, value in {**config.all_kwargs(), "pre_hook": config.pre_hook}.items()
        if key in config.kwargs or (value and (key, value) != ("num_ctas", 1))
    ]
    return f"{function.__name__}({', '.join(settings)})"


def kernel_of(config: str) -> str:
    return config.partition("(")[0]


def substitutions(saved: Case, as_run: Case) -> list[str]:
    """In words, where a replay could not take the config that failed."""
    others = [name for name in as_run.configs if saved.configs and name not in saved.configs]
    return [f"{name} ran, which is not one of the saved case's configs" for name in others]


@contextmanager
def configured(case: Case, tell: Callable[[list[str]], None] = lambda ran: None) -> Iterator[Tuning]:
    """`tell` gets the configs so far before each launch, which may crash."""
    tuning = Tuning()

    def launching(run: Callable[..., Any], tuner: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if len(tuner.configs) < 2:
            return run(tuner, *arguments, **keywords)
        restoring.enter_context(mock.patch.dict(vars(tuner)))
        tuner.nargs = dict(zip(tuner.arg_names, arguments, strict=False))
        offered = {config_name(tuner, each): each for each in tuner.prune_configs(keywords)}
        for name, config in ({config_name(tuner, each): each for each in tuner.configs} | offered).items():
            tuning.blocks[name] = [x for x in config.kwargs.values() if type(x) is int and x >= _LEAST_BLOCK]
        tuning.offered = list(dict.fromkeys([*tuning.offered, *offered]))
        # A kernel that is launched again keeps its config, as it would from the tuner's cache.
        order = [name for name in dict.fromkeys([*tuning.ran, *case.configs, *offered]) if name in offered]
        for position, name in enumerate(order):
            earlier, tuning.ran = tuning.ran, list(dict.fromkeys([*tuning.ran, name]))
            tell(tuning.ran)
            tuner.best_config = offered[name]  # a backward pass may take its blocks from there
            tried = [offered[each] for each in (order[position:] if case.state.tuning else [name])]
            try:
                return run(_choosing_the_first(tuner, tried), *arguments, **keywords)
            except Exception as error:
                if name == order[-1] or not _is_skipped(error):
                    raise
                tuning.ran = earlier
                tuning.unfit[name] = str(error).strip().rpartition("\n")[2][:200] or type(error).__name__
        raise ValueError("the autotuner's pruning left no config")

    with ExitStack() as restoring, TUNING.wrapping("Autotuner.run", launching):
        yield tuning


def _choosing_the_first(tuner: Any, configs: list[Any]) -> Any:
    """A copy with an empty cache. It takes one config as if cached; of several it runs each once, untimed."""

    def bench(call: Callable[[], Any], **options: Any) -> list[float]:
        try:
            call()
        except Exception as error:
            if not _is_skipped(error):
                raise
        return [math.inf] * 3  # of equals, the tuner takes the first

    tuner = copy.copy(tuner)
    tuner.configs, tuner.prune_configs = configs, lambda keywords: configs
    tuner.cache, tuner.cache_results, tuner.do_bench = {}, False, bench
    return tuner


def _is_skipped(error: BaseException) -> bool:
    """In the interpreter, `tl.static_assert` is a plain `assert`, whose error is wrapped in others."""
    if any(each.__name__ in _SKIPPED for each in type(error).__mro__):
        return True
    while error.__cause__:
        error = error.__cause__
    names = [frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__)]
    return isinstance(error, AssertionError) and names[-1:] == ["_new_static_assert"]


def script_for(names: Sequence[str]) -> str:
    """Code without ulpcheck that leaves each tuner the first of those configs that it has."""
    return f"""from typing import Any
from {TUNING.module} import Autotuner

{inspect.getsource(config_name)}
def only_the_cases_config(tuner, keywords, prune=Autotuner.prune_configs):
    offered = {{config_name(tuner, each): each for each in prune(tuner, keywords)}}
    return [offered[name] for name in {list(names)!r} if name in offered][:1] or [*offered.values()]

Autotuner.prune_configs = only_the_cases_config"""
