"""Test training kernels on adversarial inputs, against exact oracles with derived error bounds.

    ulpcheck.verify(reference, kernel, example=(x, weight))

Names load on first use, so that `ulpcheck --help`, the pytest plugin and the oracles do not load torch.
"""

import importlib
import os
from typing import TYPE_CHECKING, Any

from ulpcheck.version import __version__ as __version__

if TYPE_CHECKING:
    from ulpcheck import formula
    from ulpcheck.api import cases, check, either, judge, replay, verify
    from ulpcheck.errors import UncheckedWarning
    from ulpcheck.oracles.contracts import Contract
    from ulpcheck.props.kernel.signature import Unsupported
    from ulpcheck.report.model import Failure, Inconclusive, Judgement, Report
    from ulpcheck.tools.compare import Comparison, compare
    from ulpcheck.tools.large import large
    from ulpcheck.tools.watch import watch

# An sdist, or a clone on Windows, lacks the symlinks to props/ and oracles/, which lie beside this folder.
if not os.path.isdir(os.path.join(__path__[0], "props")):
    __path__.append(os.path.dirname(__path__[0]))

# Before the user's kernels are imported, by a script, the command line or a worker.
importlib.import_module("ulpcheck.props.process.older_triton").defer_the_driver()

__all__ = [
    "Comparison",
    "Contract",
    "Failure",
    "Inconclusive",
    "Judgement",
    "Report",
    "UncheckedWarning",
    "Unsupported",
    "cases",
    "check",
    "compare",
    "either",
    "formula",
    "judge",
    "large",
    "replay",
    "verify",
    "watch",
]

# The first that has a name gives it, so those that load no torch come first.
_HOMES = ("errors", "oracles.contracts", "api", "props.kernel.signature", "tools.compare", "tools.watch")


def __getattr__(name: str) -> Any:
    if name == "formula":
        return importlib.import_module("ulpcheck.formula")
    if name not in __all__:
        raise AttributeError(f"ulpcheck has no {name!r}; it has {', '.join(__all__)}")
    modules = (importlib.import_module(f"ulpcheck.{home}") for home in _HOMES)
    return next(vars(each)[name] for each in modules if name in vars(each))


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
