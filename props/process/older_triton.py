"""Letting Triton 3.2 and its next few releases import and run an autotuned kernel in the interpreter.

Their `@triton.autotune` asks the GPU's driver for a timer as it decorates, where later ones ask when they
first time something. This must run before the user's imports, so it loads no torch, and no later Triton.
"""

import functools
import importlib.metadata
import os
from typing import Any

_RELEASES = ("3.2.", "3.3.", "3.4.", "3.5.")


def defer_the_driver() -> None:
    """A second call does no harm."""
    if os.environ.get("TRITON_INTERPRET") != "1":
        return
    if not any(x.version.startswith(_RELEASES) for x in importlib.metadata.distributions(name="triton")):
        return
    from triton.runtime import Autotuner, Config, driver, interpreter

    # 3.2's interpreter ignores only the options in this list, which lacks some that every config passes.
    getattr(interpreter, "RESERVED_KWS", []).extend(Config({}).all_kwargs())
    if hasattr(Autotuner, "do_bench"):  # it is a property, which waits
        return
    construct = Autotuner.__init__

    def when_needed(*arguments: Any, **keywords: Any) -> Any:
        return driver.active.get_benchmarker()(*arguments, **keywords)

    @functools.wraps(construct)
    def constructing(*arguments: Any, do_bench: Any = None, **keywords: Any) -> None:
        construct(*arguments, do_bench=do_bench or when_needed, **keywords)

    Autotuner.__init__ = constructing
