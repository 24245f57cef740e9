"""flag-gems, made to take the CPU for an NVIDIA GPU in the interpreter. Its kernels are unchanged."""

import contextlib
import hashlib
import inspect
import os
import sys
from importlib import import_module
from types import SimpleNamespace
from unittest import mock

import interpreter
import torch
import triton
from triton.runtime.interpreter import GridExecutor, InterpretedFunction


def libtuner(configs, key, strategy=None, policy=None, warmup=None, rep=None, **options):
    return triton.autotune(configs, key, **options)


def source(kernel):
    text = inspect.getsource(kernel.fn)
    return text[text.index("def ") :]


def imported_for_the_interpreter():
    os.environ["GEMS_VENDOR"] = "nvidia"
    torch.cuda.device = lambda device: contextlib.nullcontext()
    torch.cuda.current_device = lambda: 0
    torch.cuda.get_device_capability = lambda device=None: (7, 0)  # later ones have kernels of their own
    torch.cuda.get_device_properties = lambda device=None: SimpleNamespace(
        multi_processor_count=4, L2_cache_size=2**22, major=7, minor=0
    )
    # Its launcher and its tuner keep compiled kernels, so Triton's own take their place.
    sys.modules["flag_gems.utils.libentry"] = SimpleNamespace(
        libentry=lambda: lambda kernel: kernel, libtuner=libtuner
    )
    # It writes its elementwise kernels from a jitted function's source.
    InterpretedFunction.src = property(source)
    InterpretedFunction.cache_key = property(lambda self: hashlib.sha256(self.src.encode()).hexdigest())
    InterpretedFunction.__globals__ = property(lambda self: self.fn.__globals__)
    triton.language.dtype.value = property(lambda self: self)  # the compiler wraps a dtype in a constexpr
    # It passes tensors in a class of its own, which the interpreter cannot copy to the host.
    GridExecutor._init_args_hst = lambda self, arguments, keywords: (arguments, keywords)
    GridExecutor._restore_args_dev = lambda self, *copies: None
    with mock.patch.object(import_module("triton.runtime.jit"), "JITFunction", InterpretedFunction):
        library = import_module("flag_gems")
    library.runtime.device.dispatch_key = "CPU"
    sys.modules["flag_gems.ops.maximum"].device = "cpu"
    library.utils.codegen_config_utils.get_codegen_config().prefer_block_pointer = False  # gone in Triton 3.9
    return library


flag_gems = imported_for_the_interpreter() if interpreter.IS_ON else import_module("flag_gems")


class Replaced(torch.autograd.Function):
    """Runs a function and its backward under `use_gems`, so that the reference can run outside it."""

    @staticmethod
    def forward(ctx, function, names, *inputs):
        ctx.names = names
        ctx.inputs = [x.detach().requires_grad_(x.requires_grad) for x in inputs]
        with flag_gems.use_gems(include=names), torch.enable_grad():
            ctx.output = function(*ctx.inputs)
        return ctx.output.detach()

    @staticmethod
    def backward(ctx, grad):
        leaves = [x for x in ctx.inputs if x.requires_grad]
        with flag_gems.use_gems(include=ctx.names):
            grads = iter(torch.autograd.grad(ctx.output, leaves, grad, retain_graph=True))
        return None, None, *(next(grads) if x.requires_grad else None for x in ctx.inputs)


def replaced(function, *names):
    """A function of tensors, in which flag-gems' kernels of those names replace torch's."""
    assert set(names) <= flag_gems.FULL_CONFIG_BY_FUNC.keys()
    return lambda *inputs: Replaced.apply(function, list(names), *inputs)
