"""LLVM, by way of llvmlite, which is imported only when something is to be compiled.

The same loop of 322 operations took numba 47 times as long to compile, and torch.compile 120 times, and ran
3 to 4 times slower. At some 50 ms a loop, code is cached in the process and never written to disk.
"""

import ctypes
import threading
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

# LLVM's global state is not safe between threads.
_ONE_AT_A_TIME = threading.Lock()


@cache
def _llvm() -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm


@lru_cache(1024)
def compiled(text: str, is_hot: bool) -> Callable[[bytes], bool]:
    """The function `loop` of that module. It runs without the GIL."""
    with _ONE_AT_A_TIME:
        llvm = _llvm()
        machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
            llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten(), opt=int(is_hot), jit=True
        )
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(text), machine)
        function: Any = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_char_p)(engine.get_function_address("loop"))
        function.engine = engine  # which owns the code
    return function  # type: ignore[no-any-return]
