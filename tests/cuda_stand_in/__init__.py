"""Two emulated "cuda" devices for a CPU build of torch.

Their tensors are plain ones with CUDA's dispatch keys, so CUDA's autocast and autograd's device threads are
torch's own. The kernels are the CPU's, so nothing here shows a GPU's arithmetic, speed or races. There are no
streams, graphs or device generators, and only one thread at a time may compute with a tensor.

It has to be there before torch is imported, so it needs a process of its own:

    python -m tests.cuda_stand_in script.py
    python -m tests.cuda_stand_in -m pytest tests/emulated/test_watch.py

That process's children have it too. Tests that need it go in tests/emulated/, which `make test` runs in one
such process. They can use `copied_to_host` and `capturing`, from `tests.cuda_stand_in.device`:

    with copied_to_host() as copied:
        ulpcheck.judge(...)
    assert copied.bytes < 0.05 * x.nbytes

The first use compiles device.cpp into build/, with the compiler that CXX names, or else c++.
"""

import hashlib
import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path

LIBRARY = "ULPCHECK_CUDA_STAND_IN"  # the variable that holds the compiled library's path
IS_ACTIVE = LIBRARY in os.environ
_HERE = Path(__file__).parent
ROOT = _HERE.parents[1]


class Unavailable(Exception):
    """Says why there can be no stand-in here."""


def environment():
    """For a process that is to have the stand-in."""
    paths = [_HERE / "startup", ROOT, *filter(None, [os.environ.get("PYTHONPATH")])]
    return os.environ | {LIBRARY: str(_built()), "PYTHONPATH": os.pathsep.join(map(str, paths))}


def _built():
    torch = metadata.distribution("torch")
    folder, source = Path(torch.locate_file("torch")), _HERE / "device.cpp"
    if sys.platform != "linux":
        raise Unavailable("the CUDA stand-in needs Linux")
    if any((folder / "lib" / f"libc10_{each}.so").exists() for each in ("cuda", "hip")):
        raise Unavailable("the CUDA stand-in needs a CPU build of torch, and this one is for CUDA or ROCm")
    digest = hashlib.sha256(f"{folder} {torch.version}".encode() + source.read_bytes()).hexdigest()
    library = ROOT / "build" / f"cuda-stand-in-{digest[:12]}.so"
    if not library.exists():
        _compile(source, folder, library)
    return library


def _compile(source, torch, library):
    library.parent.mkdir(exist_ok=True)
    unfinished = library.with_suffix(f".{os.getpid()}")  # another process may be building it too
    command = [os.environ.get("CXX", "c++"), "-std=c++20", "-shared", "-fPIC", source, "-o", unfinished]
    command += [f"-I{torch}/include", f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib,--no-undefined"]
    try:
        subprocess.run([*command, "-lc10", "-ltorch_cpu"], check=True, capture_output=True, text=True)
    except FileNotFoundError:
        raise Unavailable(f"the CUDA stand-in needs a C++ compiler, and there is no {command[0]}") from None
    except subprocess.CalledProcessError as error:
        raise Unavailable(f"the CUDA stand-in does not build on this torch:\n{error.stderr[:2000]}") from None
    unfinished.replace(library)
