"""Case files: exact bits and strides, the kernel's outputs and versions, in an .npz with no pickle."""

import json
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ulpcheck.errors import BadValue
from ulpcheck.oracles.formats import FLOATS, Array
from ulpcheck.props.cases import dtypes
from ulpcheck.props.cases.case import Case
from ulpcheck.props.cases.layouts import Placement
from ulpcheck.props.cases.operator import Operator, plain
from ulpcheck.props.files import write_atomically
from ulpcheck.props.kernel.outcome import Conditions, Outcome, Problem
from ulpcheck.props.records import schema, typed

VERSION = 2
MOST_BYTES = 2**32


@dataclass(frozen=True)
class Recording:
    case: Case
    conditions: Conditions
    outcome: Outcome | None  # None if the file was saved before the call
    kernel: str
    environment: Mapping[str, Any]


def save(path: Path, recording: Recording) -> None:
    case, outcome = recording.case, recording.outcome or Outcome()
    header = {
        "format": VERSION,
        "operator": case.operator.name,
        "tensors": {name: [array.dtype.name, *case.placement(name)] for name, array in case.tensors.items()},
        "options": case.options,
        "output_dtype": case.output_dtype,
        "recipe": typed.written(case.recipe, is_brief=True),
        "well_mixed": case.well_mixed,
        "position": case.position,
        "conditions": schema.conditions_data(recording.conditions),
        "outputs": recording.outcome and {name: array.dtype.name for name, array in outcome.outputs.items()},
        "problems": outcome.problems,
        "absent": outcome.absent,
        "masks": len(outcome.masks or ()),
        "kernel": recording.kernel,
        "environment": recording.environment,
    }
    if case.operator.call and not case.recipe:
        header["call"] = typed.written(case.operator.call, is_brief=True)
    arrays: dict[str, Any] = {"header": np.frombuffer(json.dumps(header).encode(), np.uint8)}
    for prefix, group in (("input", case.tensors), ("output", outcome.outputs)):
        arrays |= {f"{prefix}.{name}": _as_stored(each) for name, each in group.items()}
    arrays |= {f"mask.{at}": each.astype(np.float16) for at, each in enumerate(outcome.masks or ())}
    # Isolation saves a file before every call, and deletes it if all goes well.
    write = np.savez_compressed if recording.outcome else np.savez
    write_atomically(path, lambda file: write(file, **arrays))


def load(path: Path, find: Callable[..., Operator]) -> Recording:
    """`find` gives the operator of a name. Raises ValueError for anything but a sound file."""
    with reading(path):
        header = read_header(path)
        operator = schema.operator_of(header["recipe"] or header, str(header["operator"]), find)
        return _recording(header, read_arrays(path), operator)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns whatever a damaged file causes into one ValueError that names it."""
    try:
        yield
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError) as error:
        raise BadValue(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise BadValue(f"cannot read {path}: {error}") from None
    except Exception:  # zipfile, zlib, numpy and torch each have their own ways to say so
        raise BadValue(f"cannot read {path}: it is damaged or another kind of file; copy it again") from None


def read_arrays(path: Path, only: str | None = None) -> dict[str, Array]:
    """Any .npz without pickles. Call it within `reading`."""
    with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
        check_size(zipfile.ZipFile(file))
        try:
            return {name: arrays[name] for name in arrays if only in (None, name)}
        except (ValueError, MemoryError):
            raise BadValue("it is cut short, or has objects, which are never loaded") from None


def check_size(archive: zipfile.ZipFile) -> None:
    """Before anything is unpacked."""
    size = sum(each.file_size for each in archive.infolist())
    schema.check(size <= MOST_BYTES, f"it unpacks to over {MOST_BYTES >> 30} GiB")


def read_header(path: Path) -> dict[str, Any]:
    arrays = read_arrays(path, "header")
    schema.check("header" in arrays, "it is not a case file; for a dump, use `ulpcheck judge OP FILE`")
    header: dict[str, Any] = json.loads(arrays["header"].tobytes())
    schema.check(schema.is_count(header["format"]), "it has no format number")
    schema.check_format("it", header["format"], VERSION)
    return header


def _recording(header: Mapping[str, Any], arrays: Mapping[str, Array], operator: Operator) -> Recording:
    def array(key: str, dtype: str) -> Array:
        stored = _as_stored(found := arrays[key].view(dtypes.NUMPY[dtype]))
        schema.check(stored.dtype == arrays[key].dtype, f"{key} is not {dtype}")
        return found

    tensors, placements = {}, {}
    for name, (dtype, strides, offset) in header["tensors"].items():
        tensors[name], placements[name] = array(f"input.{name}", dtype), Placement(plain(strides), offset)
        is_valid = all(map(schema.is_count, [*strides, offset])) and len(strides) == tensors[name].ndim
        is_near = is_valid and placements[name].span(tensors[name].shape) <= MOST_BYTES // 8
        schema.check(is_near, f"{name}'s strides are not valid")
    output_dtype, position = header["output_dtype"], header["position"]
    schema.check(output_dtype in FLOATS and schema.is_count(position), "its header is not valid")
    recipe = schema.read_recipe(header["recipe"], operator) if header["recipe"] else None
    options = schema.read_options(header["options"], operator)
    well_mixed = bool(header["well_mixed"])
    case = Case(operator, tensors, options, output_dtype, placements, recipe, well_mixed, position)
    schema.check_case(case)

    outcome = None
    if header["outputs"] is not None:
        outputs = {name: array(f"output.{name}", FLOATS[x].name) for name, x in header["outputs"].items()}
        outcome = Outcome(outputs, [Problem(*map(str, each)) for each in header["problems"]])
        outcome.absent = tuple(map(str, header.get("absent", ())))
        outcome.masks = tuple(array(f"mask.{at}", "float16") for at in range(header.get("masks", 0))) or None
    conditions = schema.read_conditions(header["conditions"])
    environment = {group: dict(details) for group, details in header["environment"].items()}
    return Recording(case, conditions, outcome, str(header["kernel"]), environment)


def _as_stored(array: Array) -> Array:
    return dtypes.bits(array) if dtypes.is_foreign(array.dtype.name) else array
