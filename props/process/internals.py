"""Every private name of torch and Triton that ulpcheck relies on; a test keeps them out of other modules.

A release may drop any of them. Then the feature that needs it is lost, with a note, and nothing else.
"""

import copy
import inspect
import math
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import cache, partial
from operator import attrgetter
from types import CodeType
from typing import Any, NamedTuple
from unittest import mock

import torch

from ulpcheck.errors import BadValue

try:
    from torch.utils._python_dispatch import TorchDispatchMode
except ImportError:
    TorchDispatchMode = object  # type: ignore[assignment,misc]

# Where the native functions behind torch.nn.functional live.
NATIVE_NN = "torch._C._nn"
# How the name of each graph that Dynamo compiled begins, in the code that calls it.
GRAPH_PREFIX = "__compiled_fn"

_INTERPRETER = "triton.runtime.interpreter"
_TUNER = "triton.runtime.autotuner"
# The errors for which the autotuner passes over a config.
_SKIPPED_BY_TUNER = ("OutOfResources", "CompileTimeAssertionFailure", "PTXASError")
_NO_LIMIT = 10**6


class Feature(NamedTuple):
    """What ulpcheck can do only while torch has these names."""

    ability: str
    names: tuple[str, ...]

    @property
    def loss(self) -> str:
        """Empty while it works."""
        try:
            attrgetter(*self.names)(torch)
        except AttributeError as error:
            return f"ulpcheck cannot {self.ability} on this torch ({error})"
        return ""

    def require(self) -> None:
        if self.loss:
            raise BadValue(f"{self.loss}; upgrade ulpcheck, or install an earlier torch")


GUARDING = Feature(
    "guard the tensors that a kernel allocates",
    ("_C._functorch.peek_interpreter_stack", "_C._len_torch_dispatch_stack", "_C._get_tracing_state"),
)
TRACING = Feature(
    "read a reference",
    (
        "utils._python_dispatch.TorchDispatchMode",
        "utils._python_dispatch._disable_current_modes",
        "autograd.Function._backward_cls",
        "ops.aten.add.Tensor._schema",
        "ops.aten.add.Tensor._op_dk",
        "UntypedStorage._cdata",
        "_C._AutoDispatchBelowADInplaceOrView",
        "_C.DisableTorchFunction",
        "_C.DispatchKey",
        "_C._dispatch_has_kernel_for_dispatch_key",
    ),
)
WATCHING = Feature(
    "follow torch's calls one by one",
    (*TRACING.names, "_C._current_autograd_node", "_C._autograd._get_sequence_nr"),
)
_RANKS = Feature(
    "run on several ranks",
    (
        "distributed.distributed_c10d._get_process_group_store",
        "distributed.distributed_c10d._world",
        "distributed.ProcessGroup._get_backend",
        "distributed.ProcessGroupGloo._set_default_timeout",
    ),
)
# Ask only once Dynamo is loaded, since asking loads it.
COMPILING = Feature(
    "tell whether compiled code ran",
    (
        "_dynamo.eval_frame._callback_from_stance",
        "_dynamo.eval_frame.remove_from_cache",
        "_dynamo.convert_frame._compile",
        "_dynamo.config.cache_size_limit",
        "_dynamo.config.accumulated_cache_size_limit",
        "_dynamo.exc.Unsupported",
        "_dynamo.exc.UserError",
    ),
)


def warnings() -> list[str]:
    """Of what any check of a kernel has lost."""
    losses = [each.loss for each in (GUARDING, WATCHING, *([COMPILING] if is_dynamo_loaded() else []))]
    if _INTERPRETER in sys.modules and not can_hook_interpreter():
        losses.append("ulpcheck cannot tell whether this Triton interpreted the kernel")
    if _TUNER in sys.modules and not can_hook_tuner():
        losses.append("ulpcheck cannot choose among this Triton's configs, so it judges only the fastest")
    return [f"warning: {each}" for each in losses if each]


# Kernels and backends


def backward_kernel(name: str) -> Any:
    """torch's own softmax_backward or log_softmax_backward, or None."""
    return getattr(torch, f"_{name}_data", None)


def onednn_has_bfloat16() -> bool:
    with suppress(AttributeError):
        return torch._C._has_mkldnn and bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return torch.backends.cpu.get_cpu_capability() == "AVX512"


def is_nnpack_enabled() -> bool:
    return torch._C._get_nnpack_enabled()


def enable_nnpack(enabled: bool) -> None:
    torch._C._set_nnpack_enabled(enabled)


def use_deterministic_algorithms(mode: bool, warn_only: bool) -> None:
    """The public switch also imports and reconfigures the compiler."""
    getattr(torch._C, "_set_deterministic_algorithms", torch.use_deterministic_algorithms)(
        mode, warn_only=warn_only
    )


# Modes in which a tensor is not what it seems


def can_look_inside(function: Any) -> bool:
    """Whether it is a custom operator, and this torch lets a function mode stay on while its body runs."""
    is_operator = isinstance(function, torch._ops.OpOverload | torch._ops.OpOverloadPacket)
    is_custom = is_operator and not str(function).startswith(("aten.", "prim", "profiler.", "_c10d", "c10d."))
    return is_custom and hasattr(torch.overrides, "redispatch_function")


def is_transformed() -> bool:
    """By vmap, grad or another of torch.func's."""
    return torch._C._functorch.peek_interpreter_stack() is not None


def is_traced() -> bool:
    """By a dispatch mode or torch.jit.trace."""
    return bool(torch._C._len_torch_dispatch_stack() or torch._C._get_tracing_state())


# ATen calls


class DispatchMode(TorchDispatchMode):  # type: ignore[no-untyped-call]
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Hiding from the compiler would load it."""
        return False


class Onlooker(DispatchMode):  # type: ignore[no-untyped-call]
    """A mode under which compiled code and higher-order operators run as they would without it."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True


def running_node() -> Any:
    """Of autograd's, during backward."""
    return torch._C._current_autograd_node()


def number_of(node: Any) -> int:
    return int(node._sequence_nr())


def next_node_number() -> int:
    return int(torch._C._autograd._get_sequence_nr())


def below_autograd() -> AbstractContextManager[Any]:
    """Here a dispatch mode meets calls such as layer_norm whole, before autograd takes them apart."""
    return torch._C._AutoDispatchBelowADInplaceOrView()


@contextmanager
def without_modes() -> Iterator[None]:
    with torch.utils._python_dispatch._disable_current_modes(), torch._C.DisableTorchFunction():
        yield


def schema_of(function: Any) -> Any:
    return function._schema


def is_composite(function: Any) -> bool:
    """Whether torch itself runs it as other calls."""
    return bool(torch._C._dispatch_has_kernel_for_dispatch_key(function.name(), "CompositeImplicitAutograd"))


def as_composite(function: Any, *arguments: Any, **keywords: Any) -> Any:
    return function._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *arguments, **keywords)


def decomposition(function: Any) -> Callable[..., Any] | None:
    """One of the compiler's; or for one of its primitives, the ATen call that it stands for."""
    found: Callable[..., Any] | None = getattr(function, "impl_aten", None)
    with suppress(ImportError):
        from torch._decomp import decomposition_table

        return found or decomposition_table.get(function)
    return found


def version_of(tensor: torch.Tensor) -> int:
    """It grows whenever one of torch's calls writes to the tensor."""
    return 0 if tensor.is_inference() else getattr(tensor, "_version", 0)


def storage_key(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def custom_functions_hooked(
    is_wanted: Callable[[], bool], applying: Callable[..., Any]
) -> AbstractContextManager[Any]:
    """While `is_wanted()`, `applying(cls, ...)` gives the results of each autograd.Function's `apply(...)`.

    `apply` itself cannot be replaced: people bind it early, and in torch 2.16 it is all native code. But it
    always asks its class for `_backward_cls`, then for `forward`, and then for any `setup_context`.
    """
    due = threading.local()

    def looked_up(cls: Any, name: str) -> Any:
        if name == "_backward_cls" and is_wanted():
            due.call, due.has_grad = (cls, "forward"), torch.is_grad_enabled()
        elif getattr(due, "call", None) == (cls, name):
            due.call = None
            return partial(forward, cls, due.has_grad) if name == "forward" else lambda *_: None
        return type.__getattribute__(cls, name)

    def forward(cls: Any, has_grad: bool, /, *arguments: Any, **keywords: Any) -> Any:
        takes_context = not has_setup_context(cls)
        with torch.set_grad_enabled(has_grad):
            results = applying(cls, *arguments[takes_context:], **keywords)
        due.call = None if takes_context else (cls, "setup_context")
        return results

    return mock.patch.object(type(torch.autograd.Function), "__getattribute__", looked_up)


def has_setup_context(cls: Any) -> bool:
    usual = inspect.getattr_static(torch.autograd.Function, "setup_context")
    return inspect.getattr_static(cls, "setup_context") is not usual


# torch.compile


def is_dynamo_loaded() -> bool:
    return "torch._dynamo" in sys.modules


def hidden_from_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    """After a graph break Dynamo compiles every frame that it meets. This does not load it."""
    is_ready = hasattr(sys.modules.get("torch._dynamo"), "disable")  # its import makes tensors too
    return _disabled(function) if is_ready else function


_disabled: Callable[..., Callable[..., Any]] = cache(torch.compiler.disable)


def is_inductor_loaded() -> bool:
    return "torch._inductor.config" in sys.modules


@contextmanager
def dynamo_hooked(switching: Callable[[Any], Any], compiling: Callable[..., Any]) -> Iterator[None]:
    """Lifts Dynamo's limits on recompiling, and wraps two of its functions.

    `switching(callback)` is called as Dynamo turns itself on or off, from two frames below the wrapper that
    does so. `compiling(compile, code, ...)` is called in place of `compile(code, ...)`.
    """
    from torch._dynamo import config, convert_frame, eval_frame

    switch, compile = eval_frame._callback_from_stance, convert_frame._compile
    with (
        mock.patch.object(eval_frame, "_callback_from_stance", lambda it: switch(switching(it))),
        mock.patch.object(convert_frame, "_compile", lambda *a, **k: compiling(compile, *a, **k)),
        config.patch(cache_size_limit=_NO_LIMIT, accumulated_cache_size_limit=_NO_LIMIT),
    ):
        yield


def is_unsupported_by_dynamo(error: Exception) -> bool:
    from torch._dynamo.exc import Unsupported, UserError

    return isinstance(error, Unsupported | UserError)


def forget_graphs(code: CodeType) -> None:
    sys.modules["torch._dynamo.eval_frame"].remove_from_cache(code)


def compilation(function: Any) -> tuple[Callable[..., Any], tuple[Any, ...]] | None:
    """How to compile `function` again in another process, if it is one that torch.compile returned."""
    if not (inspect.isfunction(function) and hasattr(function, "get_compiler_config")):
        return None
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    if not {"self", "callback"} <= set(cells):  # a decorator round one, which copied its attributes
        return None
    context, backend = cells["self"].cell_contents, cells["callback"].cell_contents
    for link in ("_torchdynamo_orig_backend", "_torchdynamo_orig_callable"):
        while hasattr(backend, link):
            backend = getattr(backend, link)
    with suppress(AttributeError):
        settings = {"nopython": getattr(context, "fullgraph", False), "dynamic": context._dynamic}
        return _compile_again, (function._torchdynamo_orig_callable, backend, settings)  # type: ignore[attr-defined]
    return None


def _compile_again(function: Any, backend: Any, settings: dict[str, Any]) -> Any:
    from torch._dynamo import optimize

    return optimize(backend, **settings)(function)


def scaled_mm(*arguments: Any, **keywords: Any) -> torch.Tensor:
    Feature("call torch's own scaled product", ("_scaled_mm",)).require()
    return torch._scaled_mm(*arguments, **keywords)


# Process groups


def store_of(group: Any) -> Any:
    _RANKS.require()
    return torch.distributed.distributed_c10d._get_process_group_store(group)


@contextmanager
def collectives_giving_up(after: timedelta) -> Iterator[None]:
    """Those of every group of this process, since a kernel may use any."""
    groups = list(torch.distributed.distributed_c10d._world.pg_map)
    backends = [group._get_backend(device) for group in groups for device in group._device_types]
    before = [(each, each.options._timeout) for each in backends if hasattr(each, "_set_default_timeout")]
    try:
        for backend, timeout in before:
            backend._set_default_timeout(min(after, timeout))
        yield
    finally:
        for backend, timeout in before:
            backend._set_default_timeout(timeout)


# Triton


def can_hook_interpreter() -> bool:
    """Only once it is loaded."""
    return hasattr(sys.modules.get(_INTERPRETER), "GridExecutor")


@contextmanager
def interpreter_hooked(launching: Callable[[Any, Callable[[], Any]], Any]) -> Iterator[None]:
    """`launching(function, launch)` is called in place of each `launch()` of an interpreted function."""
    executor = sys.modules[_INTERPRETER].GridExecutor
    launch = executor.__call__

    def hooked(self: Any, /, *arguments: Any, **keywords: Any) -> Any:
        return launching(self.fn, lambda: launch(self, *arguments, **keywords))

    with mock.patch.object(executor, "__call__", hooked):
        yield


def can_hook_tuner() -> bool:
    """Only once it is loaded."""
    tuner = getattr(sys.modules.get(_TUNER), "Autotuner", None)
    return hasattr(tuner, "run") and hasattr(tuner, "prune_configs")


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


@dataclass
class Launch:
    """Of an autotuned kernel. The tuner's own code does the work, on a copy that has an empty cache."""

    tuner: Any
    tuners_run: Callable[..., Any]
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]

    @property
    def configs(self) -> dict[str, Any]:
        return {config_name(self.tuner, each): each for each in self.tuner.configs}

    def pruned(self) -> dict[str, Any]:
        tuner = copy.copy(self.tuner)
        tuner.nargs = dict(zip(tuner.arg_names, self.arguments, strict=False))
        return {config_name(tuner, each): each for each in tuner.prune_configs(self.keywords)}

    def run(self, config: Any, rivals: Sequence[Any]) -> Any:
        """As from the tuner's cache. With `rivals`, as when it tunes: each runs once, and `config` wins."""

        def bench(call: Callable[[], Any], **options: Any) -> list[float]:
            try:
                call()
            except Exception as error:
                if not tuner_skips(error):
                    raise
            return [math.inf] * 3  # of equals, the tuner takes the first

        tuner = copy.copy(self.tuner)
        tuner.configs, tuner.prune_configs = [config, *rivals], lambda keywords: [config, *rivals]
        tuner.cache, tuner.cache_results, tuner.do_bench = {}, False, bench
        self.tuner.best_config = config  # a backward pass may take its blocks from there
        return self.tuners_run(tuner, *self.arguments, **self.keywords)


@contextmanager
def tuner_hooked(launching: Callable[[Launch], Any]) -> Iterator[None]:
    """`launching` is called for each launch that has a choice of configs. The tuners are restored after."""
    tuners = sys.modules[_TUNER].Autotuner
    run, met = tuners.run, set()

    def hooked(self: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if len(self.configs) < 2:
            return run(self, *arguments, **keywords)
        if self not in met:
            met.add(self)
            restoring.enter_context(mock.patch.dict(vars(self)))
        return launching(Launch(self, run, arguments, keywords))

    with ExitStack() as restoring, mock.patch.object(tuners, "run", hooked):
        yield


def tuner_skips(error: BaseException) -> bool:
    """In the interpreter, `tl.static_assert` is a plain `assert`, whose error is wrapped in others."""
    if any(each.__name__ in _SKIPPED_BY_TUNER for each in type(error).__mro__):
        return True
    while error.__cause__:
        error = error.__cause__
    names = [frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__)]
    return isinstance(error, AssertionError) and names[-1:] == ["_new_static_assert"]


def script_for_configs(names: Sequence[str]) -> str:
    """Code without ulpcheck that leaves each tuner the first of those configs that it has."""
    return f"""from typing import Any
from {_TUNER} import Autotuner

{inspect.getsource(config_name)}
def only_the_cases_config(tuner, keywords, prune=Autotuner.prune_configs):
    offered = {{config_name(tuner, each): each for each in prune(tuner, keywords)}}
    return [offered[name] for name in {list(names)!r} if name in offered][:1] or [*offered.values()]

Autotuner.prune_configs = only_the_cases_config"""
