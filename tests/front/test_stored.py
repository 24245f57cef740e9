"""Tokens, case files and reports: they round-trip, and bad ones are refused."""

import base64
import copy
import hashlib
import io
import json
import zipfile
import zlib
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ulpcheck
from tests.front.conftest import SAMPLES, cli, failure, refused
from ulpcheck.props import files, operators
from ulpcheck.props.cases.case import build
from ulpcheck.props.kernel.outcome import Conditions, Outcome, Problem
from ulpcheck.props.records import casefiles, schema, tokens
from ulpcheck.props.search.strategies import draws
from ulpcheck.runs import audit

SAMPLED = json.loads((SAMPLES / "tokens.json").read_text())
STORED = [each["token"] for title, each in SAMPLED.items() if title.startswith("sample")]
TOKEN, FILE = STORED[0], SAMPLES / "case.npz"

ANYTHING = st.recursive(
    st.sampled_from(
        [None, True, -1, 0, 1, 3, 2**31, 2**70, 1.5, float("nan"), "", "float16", "input", "x[0]"]
    ),
    lambda each: st.lists(each, max_size=3) | st.dictionaries(st.sampled_from(["shape", "dim", "x"]), each),
    max_leaves=4,
)


def bits(case):
    digest = hashlib.sha256(
        repr([case.options, [tuple(case.placement(name)) for name in case.tensors]]).encode()
    )
    for name, array in case.tensors.items():
        digest.update(f"{name} {array.dtype.name} {array.shape}".encode() + array.tobytes())
    return digest.hexdigest()[:16]


@cache
def spaces():
    pinned = audit.plan([], None, ["float32", "bfloat16"])
    return [job.space for job in pinned]


def packed(data):
    compressor = zlib.compressobj(zdict=tokens._DICTIONARY)
    text = data if isinstance(data, bytes) else json.dumps(data).encode()
    return "ulp1_" + base64.urlsafe_b64encode(compressor.compress(text) + compressor.flush()).decode().rstrip(
        "="
    )


def edited(data, draw):
    """A copy with one value, anywhere in it, replaced or removed."""
    data = holder = copy.deepcopy(data)
    while True:
        key = draw(st.sampled_from(list(holder) if isinstance(holder, dict) else range(len(holder))))
        if not (isinstance(holder[key], dict | list) and holder[key] and draw(st.integers(0, 4))):
            break
        holder = holder[key]
    if draw(st.integers(0, 5)):
        holder[key] = draw(ANYTHING)
    else:
        del holder[key]
    return data


def with_header(change):
    arrays = casefiles.read_arrays(FILE)
    header = change(json.loads(arrays["header"].tobytes()))
    np.savez("edited.npz", **arrays | {"header": np.frombuffer(json.dumps(header).encode(), np.uint8)})
    return Path("edited.npz")


def test_a_report_round_trips_through_strict_json():
    report = failure("softmax", lambda x: x * np.nan).report
    again = ulpcheck.Report.from_json(json.loads(json.dumps(report.to_json(), allow_nan=False)))
    assert (again, str(again), again.ratio) == (report, str(report), float("inf"))


@given(st.data())
def test_any_case_round_trips(data):
    space = data.draw(st.sampled_from(spaces()))
    case = build(space.operator, data.draw(draws(space)).recipe)
    conditions = Conditions(ulpcheck.Contract().replace(sum_depth=9), "cuda:1", ("dim",), timeout=2.5)
    token = tokens.encode(case.recipe, conditions)
    assert token.replace("_", "").replace("-", "").isalnum()
    decoded, same_conditions = tokens.decode(token, operators.find)
    assert (bits(decoded), same_conditions) == (bits(case), conditions)

    outcome = Outcome({}, [Problem("exception", "forward", "raised")])
    casefiles.save(Path("case.npz"), casefiles.Recording(case, conditions, outcome, "mine:f", {}))
    loaded = casefiles.load(Path("case.npz"), operators.find)
    assert (bits(loaded.case), loaded.conditions, loaded.outcome) == (bits(case), conditions, outcome)


@given(st.integers(0, len(TOKEN) - 1), st.integers(0, 3), st.text("aZ09_-é ", max_size=3))
def test_a_mistyped_token_is_refused_or_the_same(at, lost, typed):
    with suppress(ValueError):
        assert bits(tokens.decode(TOKEN[:at] + typed + TOKEN[at + lost :], operators.find)[0]) == bits(
            tokens.decode(TOKEN, operators.find)[0]
        )


@given(st.data())
def test_an_edited_token_is_refused_or_usable(data):
    original = tokens.ORDINARY.unpack(data.draw(st.sampled_from(STORED)))[1]
    assert cli("show", packed(edited(original, data.draw))).status in (0, 2)


@given(st.data())
def test_an_edited_case_file_is_refused_or_usable(data):
    path = with_header(lambda header: edited(header, data.draw))
    assert cli("show", path, "--facts").status in (0, 2)
    assert cli("replay", path).status in (0, 1, 2, 3)


@given(st.data())
def test_an_edited_report_is_refused_or_usable(data):
    Path("edited.json").write_text(
        json.dumps(edited(json.loads((SAMPLES / "report.json").read_text()), data.draw))
    )
    assert cli("merge", "edited.json").status in (1, 2)


@given(st.floats(0, 1), st.integers(1, 255), st.booleans())
def test_a_damaged_case_file_is_refused_or_the_same(where, flip, is_cut):
    data = bytearray(FILE.read_bytes())
    at = int(where * (len(data) - 1))
    data[at] ^= flip
    Path("damaged.npz").write_bytes(data[:at] if is_cut else data)
    with suppress(ValueError):
        assert bits(casefiles.load(Path("damaged.npz"), operators.find).case) == bits(
            tokens.decode(TOKEN, operators.find)[0]
        )


def test_a_newer_format_says_to_upgrade():
    assert "upgrade" in refused("replay", TOKEN.replace("ulp1", "ulp3"))
    assert "upgrade" in refused("replay", with_header(lambda header: header | {"format": 3}))
    Path("newer.json").write_text('{"format": 3}')
    assert "upgrade" in refused("merge", "newer.json")


def test_a_token_past_a_limit_is_refused_before_anything_is_built():
    data = tokens.ORDINARY.unpack(TOKEN)[1]
    data["recipe"]["tensors"]["input"]["shape"] = [2**20, 2**20]
    assert f"over {schema.MOST_ELEMENTS} elements" in refused("show", packed(data))
    assert "over 16 MiB" in refused("show", packed(b" " * 2**25))


def test_a_file_past_a_limit_is_refused_before_it_is_unpacked(monkeypatch):
    def far_apart(header):
        header["tensors"]["input"][1] = [2**40] * len(header["tensors"]["input"][1])
        return header

    assert "strides" in refused("replay", with_header(far_apart))
    claim = io.BytesIO()
    np.lib.format.write_array_header_1_0(claim, {"descr": "|u1", "fortran_order": False, "shape": (2**45,)})
    with zipfile.ZipFile("claims.npz", "w") as archive:
        archive.writestr("header.npy", claim.getvalue())
    assert "cut short" in refused("replay", "claims.npz")
    monkeypatch.setattr(casefiles, "MOST_BYTES", 100)
    assert "unpacks to over" in refused("replay", FILE)


def test_nothing_in_a_case_file_is_imported_or_run(tmp_path):
    (tmp_path / "trap.py").write_text("open('sprung', 'w')")
    code = "'''\"\"\"\nopen('sprung', 'w')\n#"
    assert "unknown operator" in refused(
        "replay", with_header(lambda header: header | {"operator": "trap:f"})
    )

    def everywhere(header):
        header["conditions"] |= {"reference": code}
        return header | {"kernel": "trap:f", "problems": [["input changed", code, code]]}

    assert cli("replay", with_header(everywhere)).status == 0
    assert "sprung" not in cli("repro", "edited.npz").out
    assert not (tmp_path / "sprung").exists()


def test_an_interrupted_write_leaves_the_old_file(tmp_path):
    def half(file):
        file.write(b"ne")
        raise KeyboardInterrupt

    files.write_text(tmp_path / "folder" / "file", "old")
    with pytest.raises(KeyboardInterrupt):
        files.write_atomically(tmp_path / "folder" / "file", half)
    assert [each.read_text() for each in (tmp_path / "folder").iterdir()] == ["old"]
