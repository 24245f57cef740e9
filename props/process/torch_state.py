"""torch's global switches, in one table; and what else a worker takes over from its parent."""

import functools
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch

from ulpcheck.props import subnormals
from ulpcheck.props.process import internals


class Switch(NamedTuple):
    """A worker inherits each one that it can `write`. Each release of torch has only some."""

    read: Callable[[], Any]
    write: Callable[[Any], object] | None = None
    line: str = ""  # that sets it in a script, with {} for the value
    picks_kernel: bool = False  # so a script that calls torch's kernel sets it
    on_cuda: bool = False  # it changes a GPU's arithmetic, so reports record it, under its name here


def _under_backends(path: Iterable[str]) -> Any:
    return functools.reduce(getattr, path, torch.backends)


def _flag(path: str, **roles: bool) -> Switch:
    *owners, name = path.split(".")
    return Switch(
        lambda: _under_backends([*owners, name]),
        lambda value: setattr(_under_backends(owners), name, value),
        f"torch.backends.{path} = {{}}",
        **roles,
    )


def _attention(backend: str) -> Switch:
    cuda, enable = torch.backends.cuda, f"enable_{backend}_sdp"
    read, write = getattr(cuda, f"{backend}_sdp_enabled"), getattr(cuda, enable)
    return Switch(read, write, f"torch.backends.cuda.{enable}({{}})", picks_kernel=True)


def _allow_split_k(half: str, is_allowed: bool) -> None:
    """It is set together with the flag for reduced precision."""
    matmul, name = torch.backends.cuda.matmul, f"allow_{half}_reduced_precision_reduction"
    setattr(matmul, name, (getattr(matmul, name), is_allowed))


def _tf32(owner: str, legacy_owner: str) -> Switch:
    """What several switches come to. torch 2.9 replaced allow_tf32, whose getter may then raise."""
    precision, legacy = _flag(f"{owner}.fp32_precision"), _flag(f"{legacy_owner}.allow_tf32")

    def read() -> bool:
        try:
            return bool(precision.read() == "tf32")
        except AttributeError:
            return bool(legacy.read())

    return Switch(read, on_cuda=True)


_HAVE_PRECISION = (
    "cudnn",
    "cuda.matmul",
    "cudnn.conv",
    "cudnn.rnn",
    "mkldnn",
    "mkldnn.matmul",
    "mkldnn.conv",
)

SWITCHES = {
    "tf32_matmul": _tf32("cuda.matmul", "cuda.matmul"),
    "tf32_convolution": _tf32("cudnn.conv", "cudnn"),
    **{
        name: _flag(f"cuda.matmul.allow_{name}", on_cuda=True)
        for name in ("fp16_reduced_precision_reduction", "bf16_reduced_precision_reduction")
    },
    **{
        f"{half}_split_k": _flag(f"cuda.matmul.allow_{half}_reduced_precision_reduction_split_k")._replace(
            write=functools.partial(_allow_split_k, half)
        )
        for half in ("fp16", "bf16")
    },
    "math_attention_in_half": Switch(
        lambda: torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed(),  # type: ignore[no-untyped-call]
        lambda value: torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(value),
    ),
    "fp16_accumulation": _flag("cuda.matmul.allow_fp16_accumulation", on_cuda=True),
    "threads": Switch(
        torch.get_num_threads, torch.set_num_threads, "torch.set_num_threads({})", picks_kernel=True
    ),
    "mkldnn": _flag("mkldnn.enabled", picks_kernel=True),
    "cudnn": _flag("cudnn.enabled", picks_kernel=True, on_cuda=True),
    "cudnn_benchmark": _flag("cudnn.benchmark", on_cuda=True),
    "nnpack": Switch(
        internals.is_nnpack_enabled,
        internals.enable_nnpack,
        "torch.backends.nnpack.set_flags({})",
        picks_kernel=True,
    ),
    **{f"{name}_attention": _attention(name) for name in ("flash", "mem_efficient", "cudnn", "math")},
    "default_dtype": Switch(torch.get_default_dtype, torch.set_default_dtype),
    "flush_denormal": Switch(subnormals.are_flushed, torch.set_flush_denormal),
    "deterministic": Switch(torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
    **{f"{name}_deterministic": _flag(f"{name}.deterministic") for name in ("mkldnn", "cudnn")},
    "xpu_tf32": _flag("mkldnn.allow_tf32"),
    # Each of these overrides those before it.
    "matmul_precision": Switch(
        torch.get_float32_matmul_precision,
        torch.set_float32_matmul_precision,
        "torch.set_float32_matmul_precision({})",
    ),
    "cublas_allow_tf32": _flag("cuda.matmul.allow_tf32"),
    "cudnn_allow_tf32": _flag("cudnn.allow_tf32"),
    "fp32_precision": _flag("fp32_precision"),
    **{f"{owner}.fp32_precision": _flag(f"{owner}.fp32_precision") for owner in _HAVE_PRECISION},
}


def current(names: Iterable[str]) -> dict[str, Any]:
    """The values of those that can be read."""
    values = {}
    for name in names:
        with suppress(AttributeError, RuntimeError):  # not in this release, or set through a newer flag
            values[name] = SWITCHES[name].read()
    return values


def settable() -> dict[str, Any]:
    return current(name for name, each in SWITCHES.items() if each.write)


def write(values: Mapping[str, Any]) -> None:
    """Only those that differ, since torch objects to a mix of its old and new flags."""
    for name, value in values.items():
        setter = SWITCHES[name].write
        assert setter is not None, f"{name} follows other switches"
        if current([name]).get(name) != value:
            with suppress(AttributeError):  # not in this release
                setter(value)


@contextmanager
def switched(**values: Any) -> Iterator[None]:
    """Every switch is put back, since setting one may set others."""
    before = settable() if values else {}
    try:
        write(values)
        yield
    finally:
        write(before)


class Surroundings(NamedTuple):
    path: list[str]
    folder: str
    environment: dict[str, str]
    switches: dict[str, Any]


def surroundings() -> Surroundings:
    return Surroundings(list(sys.path), os.getcwd(), dict(os.environ), settable())


def adopt(parents: Surroundings) -> None:
    sys.path[:] = parents.path
    os.chdir(parents.folder)
    os.environ.clear()
    os.environ.update(parents.environment)
    write(parents.switches)
