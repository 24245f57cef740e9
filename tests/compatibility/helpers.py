"""What these tests share. Like them, it uses only what a release promises to its users."""

import hashlib
import inspect
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from typer.testing import CliRunner

import ulpcheck
from ulpcheck.cli import app

HERE = Path(__file__).parent
FIRST = HERE / "release_04e6976"
KERNELS = "tests.compatibility.kernels"


def frozen(pattern):
    """The files of every release that match."""
    found = sorted(HERE.glob(f"release_*/{pattern}"))
    assert found, pattern
    return found


def label(path):
    return path.relative_to(HERE).as_posix().removeprefix("release_")


def cli(*words, status=0):
    """What the command printed, once it has exited with `status`."""
    result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def python(*words, status=0):
    result = subprocess.run([sys.executable, *map(str, words)], capture_output=True, text=True, timeout=600)
    assert result.returncode == status, result.stdout + result.stderr
    return result.stdout


def with_signature(function, positional, named):
    """A kernel's signature decides which arguments it is given, and how."""
    function.__signature__ = inspect.Signature(
        [inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY) for name in positional]
        + [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None) for name in named]
    )
    return function


def digest(value):
    """Of all that a kernel can see in its arguments."""
    if isinstance(value, torch.Tensor):
        packed = torch.empty(value.shape, dtype=value.dtype).copy_(value.detach())
        value = (
            value.dtype,
            tuple(value.shape),
            value.stride(),
            packed.view(-1).view(torch.uint8).numpy().tobytes(),
        )
    elif isinstance(value, dict):
        value = {name: digest(each) for name, each in sorted(value.items())}
    elif isinstance(value, list | tuple):
        value = list(map(digest, value))
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def given(case, positional, named, **keywords):
    """A digest of the arguments that a replay hands to a kernel with these parameters."""
    seen = []

    def kernel(*arguments, **options):
        seen.append(digest([arguments, options]))
        raise ulpcheck.Unsupported

    ulpcheck.replay(case, with_signature(kernel, positional, named), **keywords)
    return seen[0]


def given_huge(case, operator, positional, named):
    """The same, then the upstream gradient's digest. They come through a file, from a worker."""
    log = Path(tempfile.mkdtemp(dir=".")).absolute() / "digests"

    def note(value):
        with log.open("a") as file:
            print(digest(value), file=file)

    def kernel(*arguments, **options):
        note([arguments, options])
        if operator == "adamw":
            raise ulpcheck.Unsupported
        output = getattr(torch.nn.functional, operator)(*arguments, **options)
        if output.requires_grad:  # backward runs only after a right forward
            output.register_hook(note)
        return output

    ulpcheck.replay(case, with_signature(kernel, positional, named))
    return log.read_text().split()
