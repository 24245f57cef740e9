"""The private names of torch and Triton that ulpcheck relies on, by the feature that needs them.

A release may drop any of them. Then that feature is lost, with a note, and nothing else.
"""

import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from datetime import timedelta
from functools import cache, partial
from operator import attrgetter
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


class Feature(NamedTuple):
    """What ulpcheck can do only while `module` has these names. Asking never loads that module."""

    ability: str
    names: tuple[str, ...]
    module: str = "torch"

    def find(self, *names: str) -> Any:
        return attrgetter(*names)(sys.modules[self.module])

    @property
    def loss(self) -> str:
        """Empty while it works, or is not needed."""
        try:
            if self.module in sys.modules:
                self.find(*self.names)
        except AttributeError as error:
            return f"ulpcheck cannot {self.ability} on this {self.module.partition('.')[0]} ({error})"
        return ""

    @property
    def is_ready(self) -> bool:
        return self.module in sys.modules and not self.loss

    def require(self) -> None:
        if self.loss:
            raise BadValue(f"{self.loss}; upgrade ulpcheck, or install an earlier torch")

    def wrapping(self, name: str, wrapper: Callable[..., Any]) -> AbstractContextManager[Any]:
        """Within it, `wrapper(function, ...)` is called in place of the `function(...)` of that name."""
        if not self.is_ready:
            return nullcontext()
        function, (owner, _, last) = self.find(name), name.rpartition(".")
        return mock.patch.object(self.find(owner), last, lambda *a, **k: wrapper(function, *a, **k))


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
COMPILING = Feature(
    "tell whether compiled code ran",
    (
        "eval_frame._callback_from_stance",
        "eval_frame.remove_from_cache",
        "convert_frame._compile",
        "config.cache_size_limit",
        "config.accumulated_cache_size_limit",
        "exc.Unsupported",
        "exc.UserError",
    ),
    "torch._dynamo",
)
INTERPRETING = Feature(
    "tell whether a kernel was interpreted", ("GridExecutor",), "triton.runtime.interpreter"
)
TUNING = Feature(
    "judge any config but the fastest",
    ("Autotuner.run", "Autotuner.prune_configs"),
    "triton.runtime.autotuner",
)
# A kernel may load their modules as late as it likes.
HOOKS = (COMPILING, INTERPRETING, TUNING)


def warnings() -> list[str]:
    """Of what any check of a kernel has lost."""
    return [f"warning: {each.loss}" for each in (GUARDING, WATCHING, *HOOKS) if each.loss]


# Kernels and backends


def backward_kernel(name: str) -> Any:
    """torch's own softmax_backward or log_softmax_backward, or None."""
    return getattr(torch, f"_{name}_data", None)


def onednn_has_bfloat16() -> bool:
    with suppress(AttributeError):
        return torch._C._has_mkldnn and bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return torch.backends.cpu.get_cpu_capability() == "AVX512"


@contextmanager
def deterministic() -> Iterator[None]:
    """torch's mode, which only warns unless it was on. The public switch imports and changes the compiler."""
    was_on = torch.are_deterministic_algorithms_enabled()
    warned_only = torch.is_deterministic_algorithms_warn_only_enabled()
    had_compiler = "torch._inductor.config" in sys.modules
    switch = getattr(torch._C, "_set_deterministic_algorithms", torch.use_deterministic_algorithms)
    switch(True, warn_only=warned_only or not was_on)
    try:
        yield
    finally:
        if not had_compiler and "torch._inductor.config" in sys.modules:  # which may have copied the mode
            switch = torch.use_deterministic_algorithms
        switch(was_on, warn_only=warned_only)


# Modes in which a tensor is not what it seems


def can_look_inside(function: Any) -> bool:
    """Whether it is a custom operator, and this torch lets a function mode stay on while its body runs."""
    is_operator = isinstance(function, torch._ops.OpOverload | torch._ops.OpOverloadPacket)
    is_custom = is_operator and not str(function).startswith(("aten.", "prim", "profiler.", "_c10d", "c10d."))
    return is_custom and hasattr(torch.overrides, "redispatch_function")


def is_traced() -> bool:
    """By one of torch.func's transforms, a dispatch mode or torch.jit.trace."""
    return any(is_on() for is_on in GUARDING.find(*GUARDING.names))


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


def hidden_from_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    """After a graph break Dynamo compiles every frame that it meets. This does not load it."""
    is_ready = hasattr(sys.modules.get("torch._dynamo"), "disable")  # its import makes tensors too
    return _disabled(function) if is_ready else function


_disabled: Callable[..., Callable[..., Any]] = cache(torch.compiler.disable)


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
