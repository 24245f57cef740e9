"""Test training kernels on adversarial inputs, against exact oracles with derived error bounds.

    ulpcheck.verify(reference, kernel, example=(x, weight))

Names load on first use, so that `ulpcheck --help`, the pytest plugin and the oracles do not load torch.
"""

import importlib
import os

import lazy_loader

# An sdist, or a clone on Windows, lacks the symlinks to props/ and oracles/, which lie beside this folder.
if not os.path.isdir(os.path.join(__path__[0], "props")):
    __path__.append(os.path.dirname(__path__[0]))

# Before the user's kernels are imported, by a script, the command line or a worker.
importlib.import_module("ulpcheck.props.process.older_triton").defer_the_driver()

# __init__.pyi lists the names.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
