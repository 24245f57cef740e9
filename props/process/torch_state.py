"""What a worker takes over from its parent, with the switches that decide which kernel torch runs."""

import functools
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch

# Under torch.backends. Each release has only some; fp32_precision comes last, as it overrides allow_tf32.
_FLAGS = (
    *(f"mkldnn.{name}" for name in ("enabled", "deterministic")),
    *(f"cudnn.{name}" for name in ("enabled", "benchmark", "deterministic", "allow_tf32")),
    *(f"cuda.matmul.allow_{name}_reduced_precision_reduction" for name in ("fp16", "bf16")),
    "cuda.matmul.allow_fp16_accumulation",
    "fp32_precision",
    *(f"{name}.fp32_precision" for name in ("cudnn", "cuda.matmul", "cudnn.conv", "cudnn.rnn")),
    *(f"{name}.fp32_precision" for name in ("mkldnn", "mkldnn.matmul", "mkldnn.conv")),
)


class Surroundings(NamedTuple):
    path: list[str]
    folder: str
    environment: dict[str, str]
    settings: dict[str, Any]


def surroundings() -> Surroundings:
    settings = {}
    for name, (read, _) in _settings().items():
        with suppress(AttributeError, RuntimeError):  # not in this release, or set through a newer flag
            settings[name] = read()
    return Surroundings(list(sys.path), os.getcwd(), dict(os.environ), settings)


def adopt(parents: Surroundings) -> None:
    sys.path[:] = parents.path
    os.chdir(parents.folder)
    os.environ.clear()
    os.environ.update(parents.environment)
    own, settings = surroundings().settings, _settings()
    for name, value in parents.settings.items():
        if own.get(name) != value:  # torch objects to a mix of old and new flags, so touch no more
            settings[name][1](value)


def _settings() -> dict[str, tuple[Callable[[], Any], Callable[[Any], object]]]:
    def flag(path: str) -> tuple[Callable[[], Any], Callable[[Any], object]]:
        *owners, name = path.split(".")
        return (
            lambda: functools.reduce(getattr, [*owners, name], torch.backends),
            lambda value: setattr(functools.reduce(getattr, owners, torch.backends), name, value),
        )

    cuda = torch.backends.cuda
    return {
        "threads": (torch.get_num_threads, torch.set_num_threads),
        "default dtype": (torch.get_default_dtype, torch.set_default_dtype),
        "flush denormal": (lambda: sys.float_info.min / 2 == 0, torch.set_flush_denormal),
        "matmul precision": (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
        "deterministic": (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
        "nnpack": (torch._C._get_nnpack_enabled, torch._C._set_nnpack_enabled),
        **{
            name: (getattr(cuda, f"{name}_sdp_enabled"), getattr(cuda, f"enable_{name}_sdp"))
            for name in ("flash", "mem_efficient", "math", "cudnn")
        },
        **{path: flag(path) for path in _FLAGS},
    }
