"""Sending a function to a worker."""

import importlib
import io
import marshal
import sys
import traceback
from collections.abc import Collection, Iterable
from contextlib import ExitStack
from types import CodeType, ModuleType
from typing import Any

import cloudpickle

from ulpcheck.errors import BadType
from ulpcheck.props.process import internals

_REMEDY = "define the kernel at the top level of an importable module, or leave out isolate"


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, ModuleType) and type(value) is not ModuleType:  # torch.backends and its kin
            return importlib.import_module, (value.__name__,)
        if isinstance(value, CodeType):  # cloudpickle may drop the file's name, which messages need
            return marshal.loads, (marshal.dumps(value),)
        reduced = super().reducer_override(value)  # NotImplemented for what a worker can import by name
        return reduced if reduced is NotImplemented else internals.compilation(value) or reduced


def dumps(value: Any, by_value: Collection[str] = ()) -> bytes:
    """What the modules in `by_value` define is copied, where it would otherwise be imported."""
    registered = cloudpickle.list_registry_pickle_by_value()
    with ExitStack() as stack, io.BytesIO() as file:
        for name in {*by_value, *_being_imported()} - registered:
            cloudpickle.register_pickle_by_value(sys.modules[name])
            stack.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])
        try:
            _Pickler(file).dump(value)
        except Exception as error:  # pickling runs the user's code
            raise BadType(f"cannot send the kernel to a worker ({error}); {_REMEDY}") from None
        return file.getvalue()


def _being_imported() -> Iterable[str]:
    """A module that starts a worker as it is imported would start another if that worker imported it."""
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        name = frame.f_globals.get("__name__", "__main__")
        is_module = frame.f_code.co_name == "<module>" and name != "__main__"
        if is_module and getattr(sys.modules.get(name), "__dict__", None) is frame.f_globals:
            yield name


def missing_modules(error: Exception, tried: Collection[str]) -> set[str]:
    """Which to copy, after a worker could not import one: pytest and notebooks load some by path."""
    name = error.name if isinstance(error, ModuleNotFoundError) else None
    found = {each for each in list(sys.modules) if name and f"{each}.".startswith(f"{name}.")}
    if found <= set(tried):
        raise BadType(f"a worker cannot load the kernel ({type(error).__name__}: {error}); {_REMEDY}")
    return found
