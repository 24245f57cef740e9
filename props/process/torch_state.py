"""torch's global switches, in one table. Each release of torch has only some."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from operator import attrgetter
from typing import Any, NamedTuple

import torch

from ulpcheck.props import subnormals


class Switch(NamedTuple):
    read: Callable[[], Any]
    write: Callable[[Any], object]
    line: str = ""  # that sets it in a script, with {} for the value


def _flag(path: str) -> Switch:
    """An attribute under torch.backends."""
    owner, _, name = f"backends.{path}".rpartition(".")
    return Switch(
        lambda: attrgetter(f"{owner}.{name}")(torch),
        lambda value: setattr(attrgetter(owner)(torch), name, value),
        f"torch.{owner}.{name} = {{}}",
    )


def _functions(getter: str, setter: str) -> Switch:
    return Switch(
        lambda: attrgetter(getter)(torch)(),
        lambda value: attrgetter(setter)(torch)(value),
        f"torch.{setter}({{}})",
    )


def _split_k(half: str) -> Switch:
    """It is set together with the flag for reduced precision."""
    name = f"cuda.matmul.allow_{half}_reduced_precision_reduction"
    both = _flag(name)
    return Switch(_flag(f"{name}_split_k").read, lambda value: both.write((both.read(), value)))


def _tf32(newer: str, legacy: str) -> Switch:
    """What two switches come to. torch 2.9 replaced allow_tf32, whose getter may then raise."""

    def read() -> bool:
        found = current([newer]) or current([legacy])
        return found.get(newer) == "tf32" or bool(found.get(legacy))

    return _OWN[legacy]._replace(read=read)


_HALVES = ("fp16", "bf16")
_REDUCTIONS = [f"{half}_reduced_precision_reduction" for half in _HALVES]
_ATTENTION = {
    f"{name}_attention": _functions(f"backends.cuda.{name}_sdp_enabled", f"backends.cuda.enable_{name}_sdp")
    for name in ("flash", "mem_efficient", "cudnn", "math")
}
_BACKENDS = ("cudnn", "cuda.matmul", "cudnn.conv", "cudnn.rnn", "mkldnn", "mkldnn.matmul", "mkldnn.conv")

# Those that hold a value of their own, which a worker inherits.
_OWN = {
    **{name: _flag(f"cuda.matmul.allow_{name}") for name in _REDUCTIONS},
    **{f"{half}_split_k": _split_k(half) for half in _HALVES},
    "fp16_accumulation": _flag("cuda.matmul.allow_fp16_accumulation"),
    "math_attention_in_half": _functions(
        "backends.cuda.fp16_bf16_reduction_math_sdp_allowed",
        "backends.cuda.allow_fp16_bf16_reduction_math_sdp",
    ),
    **_ATTENTION,
    "threads": _functions("get_num_threads", "set_num_threads"),
    "mkldnn": _flag("mkldnn.enabled"),
    "cudnn": _flag("cudnn.enabled"),
    "cudnn_benchmark": _flag("cudnn.benchmark"),
    "nnpack": _functions("_C._get_nnpack_enabled", "backends.nnpack.set_flags"),
    "default_dtype": _functions("get_default_dtype", "set_default_dtype"),
    "flush_denormal": Switch(subnormals.are_flushed, torch.set_flush_denormal),
    "deterministic": _functions("get_deterministic_debug_mode", "set_deterministic_debug_mode"),
    **{f"{name}_deterministic": _flag(f"{name}.deterministic") for name in ("mkldnn", "cudnn")},
    "xpu_tf32": _flag("mkldnn.allow_tf32"),
    # Each of these overrides those before it.
    "matmul_precision": _functions("get_float32_matmul_precision", "set_float32_matmul_precision"),
    "cublas_allow_tf32": _flag("cuda.matmul.allow_tf32"),
    "cudnn_allow_tf32": _flag("cudnn.allow_tf32"),
    "fp32_precision": _flag("fp32_precision"),
    **{f"{name}.fp32_precision": _flag(f"{name}.fp32_precision") for name in _BACKENDS},
}
SWITCHES = _OWN | {
    "tf32_matmul": _tf32("cuda.matmul.fp32_precision", "cublas_allow_tf32"),
    "tf32_convolution": _tf32("cudnn.conv.fp32_precision", "cudnn_allow_tf32"),
}
# A script that calls torch's kernel sets these.
PICKING_KERNELS = ["threads", "mkldnn", "cudnn", "nnpack", *_ATTENTION]
# These change a GPU's arithmetic, so reports record them.
ON_CUDA = ["tf32_matmul", "tf32_convolution", *_REDUCTIONS, "fp16_accumulation", "cudnn", "cudnn_benchmark"]


def current(names: Iterable[str] = _OWN) -> dict[str, Any]:
    """The values of those that can be read; by default, of all that hold their own."""
    values = {}
    for name in names:
        with suppress(AttributeError, RuntimeError):  # not in this release, or set through a newer flag
            values[name] = SWITCHES[name].read()
    return values


def lines(values: Mapping[str, Any]) -> list[str]:
    """That set them in a script."""
    return [SWITCHES[name].line.format(repr(value)) for name, value in values.items()]


def write(values: Mapping[str, Any]) -> None:
    """Only those that differ, since torch objects to a mix of its old and new flags."""
    for name, value in values.items():
        if current([name]).get(name) != value:
            with suppress(AttributeError):  # not in this release
                SWITCHES[name].write(value)


@contextmanager
def switched(**values: Any) -> Iterator[None]:
    """Every switch is put back, since setting one may set others."""
    before = current() if values else {}
    try:
        write(values)
        yield
    finally:
        write(before)
