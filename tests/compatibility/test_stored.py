"""What a release stored still opens, whole: tokens, huge tokens, case files, reports and settings.

Beside each sample, `shows` is what `ulpcheck show` said of it, with the SHA-256 of all its tensors' bits.
`given` is a digest of what a replay handed to a kernel with the parameters in `kernel`.
"""

import json
import re
import shutil
from pathlib import Path

import pytest

import ulpcheck
from tests.compatibility import kernels
from tests.compatibility.helpers import FIRST, cli, digest, frozen, given, given_huge, label

STORED = FIRST / "stored"
SLICED = {"layouts": ["sliced"], "shape": (2, 3), "backward": False}


def samples(name):
    return {
        f"{label(path.parents[1])}/{title}": sample | {"folder": path.parent, "title": title}
        for path in frozen(f"stored/{name}")
        for title, sample in json.loads(path.read_text()).items()
    }


TOKENS, HUGE, CASES = map(samples, ["tokens.json", "huge-tokens.json", "cases.json"])
REFERENCES = samples("references.json")


def not_shown(case, facts):
    shown = " ".join(cli("show", case).split())
    return [fact for fact in facts if not re.search(rf"(?<!\w){re.escape(fact)}(?![\w.])", shown)]


def kept(old, new):
    """`new` without the keys that were added since `old`."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {key: kept(old[key], value) for key, value in new.items() if key in old}
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return list(map(kept, old, new))
    return new


@pytest.mark.parametrize("sample", TOKENS.values(), ids=TOKENS)
def test_a_token_makes_the_same_case(sample):
    """A kernel that names no option can replay a case only if its options are still the defaults."""
    assert not_shown(sample["token"], sample["shows"]) == []
    if "kernel" in sample:
        assert given(sample["token"], **sample["kernel"]) == sample["given"]


@pytest.mark.parametrize("sample", HUGE.values(), ids=HUGE)
def test_a_huge_token_describes_the_same_case(sample):
    assert not_shown(sample["token"], sample["shows"]) == []


@pytest.mark.parametrize(
    "sample",
    [  # each starts a worker
        pytest.param(each, id=name, marks=() if "cross_entropy" in name else pytest.mark.thorough)
        for name, each in HUGE.items()
        if "kernel" in each
    ],
)
def test_a_huge_token_makes_the_same_tensors(sample):
    assert given_huge(sample["token"], **sample["kernel"]) == sample["given"]


def test_a_huge_case_file_holds_its_case_and_its_message():
    message = json.loads((STORED / "huge-1.json").read_text())["found"]["message"]
    facts = [*HUGE["04e6976/sample"]["shows"], " ".join(message.split())]
    assert not_shown(STORED / "huge-1.json", facts) == []


@pytest.mark.parametrize("sample", CASES.values(), ids=CASES)
def test_a_case_file_holds_its_case_and_its_failure(sample):
    path = sample["folder"] / sample["title"]
    assert not_shown(path, sample["shows"]) == []
    assert sample["judged"] in cli("judge", path, status=1)
    if "kernel" in sample:
        assert given(path, **sample["kernel"]) == sample["given"]


@pytest.mark.parametrize(
    "case", [STORED / "case.npz", TOKENS["04e6976/sample 1, softmax"]["token"]], ids=["file", "token"]
)
def test_a_stored_failure_fails_its_kernel_and_no_other(case):
    wrong, right = (ulpcheck.replay(case, each) for each in (kernels.ignores_strides, kernels.right))
    assert (wrong.verdict, right.verdict) == ("fail", "pass")
    assert right.ratio <= 1 < wrong.ratio


@pytest.mark.parametrize("path", frozen("stored/report*.json"), ids=label)
def test_a_report_loses_nothing(path):
    data = json.loads(path.read_text())
    report = ulpcheck.Report.from_json(data)
    assert kept(data, report.to_json()) | {"format": data["format"]} == data
    assert (report.verdict, report.seed) == (data["verdict"], data["seed"])

    def attributes(found, stored):
        return [{key: getattr(each, key) for key in old} for each, old in zip(found, stored, strict=True)]

    assert attributes(report.rows, data["rows"]) == data["rows"]
    findings = [
        {key: each[key] for key in ("message", "token", "command", "path", "known")}
        for run in data["runs"]
        for each in run["findings"]
    ]
    findings.sort(key=lambda each: bool(each["known"]))
    assert attributes([*report.failures, *report.known], findings) == findings


@pytest.mark.parametrize("path", frozen("stored/false-pass.json"), ids=label)
def test_a_report_that_passed_beside_a_failure_opens_as_a_failure(path):
    data = json.loads(path.read_text())
    report = ulpcheck.Report.from_json(data)
    assert (data["verdict"], report.verdict, len(report.failures)) == ("pass", "fail", 1)


@pytest.mark.parametrize("names", [["report.json"], ["report-shard-1.json", "report-shard-2.json"]], ids=len)
def test_reports_are_merged_and_shown_again(names):
    shown = cli("merge", *(STORED / name for name in names), "--json", "all.json", status=1)
    rows = [row for name in names for row in json.loads((STORED / name).read_text())["rows"]]
    assert kept(rows, json.loads(Path("all.json").read_text())["rows"]) == rows
    assert "output, grad_input are wrong" in shown


def test_settings_give_their_seed_and_excuse_their_fault(monkeypatch):
    shutil.copy(STORED / "ulpcheck.toml", ".")
    report = ulpcheck.verify("softmax", kernels.ignores_strides, **SLICED)
    assert (report.seed, {each.known for each in report.known}) == (12, {"ignores-strides"})

    monkeypatch.setenv("ULPCHECK_PROFILE", "nightly")
    with pytest.raises(ulpcheck.Failure) as raised:  # a dtype that the fault does not name
        ulpcheck.verify("softmax", kernels.ignores_strides, dtype="float64", **SLICED)
    assert raised.value.report.seed == 99
    assert ulpcheck.replay(raised.value.token, kernels.ignores_strides).verdict == "fail"


def test_settings_of_version_2_choose_the_ranks_that_fail():
    shutil.copy(FIRST.with_name("release_d526cbb") / "stored/ulpcheck.toml", ".")
    report = ulpcheck.verify("softmax", kernels.scaled, **SLICED)
    assert report.seed == 7
    assert "fail_on in the settings leaves this rank out" in str(report)


def test_every_key_of_the_settings_is_read(monkeypatch):
    shutil.copy(STORED / "every-key.toml", "mine.toml")
    monkeypatch.setenv("ULPCHECK_SETTINGS", "mine.toml")
    monkeypatch.delenv("ULPCHECK_DIR")
    Path("corpus").mkdir()
    report = ulpcheck.verify("softmax", kernels.scaled, **SLICED)
    assert (report.seed, {each.known for each in report.known}) == (3, {"slightly-large"})

    with pytest.raises(ulpcheck.Failure) as raised:  # a width that the fault does not name
        ulpcheck.verify("softmax", kernels.scaled, **SLICED | {"shape": (2, 4)})
    assert raised.value.path.parent.samefile("kept")

    seen = []

    def kernel(input):
        seen.append(digest(input))
        return kernels.right(input) * 2

    shutil.copy(STORED / "case.npz", "corpus")
    with pytest.raises(ulpcheck.Failure):
        ulpcheck.verify("softmax", kernel, dtype="bfloat16")
    ulpcheck.replay(STORED / "case.npz", kernel)
    assert seen[0] == seen[-1]  # a run starts with its corpus


@pytest.mark.parametrize("sample", REFERENCES.values(), ids=REFERENCES)
def test_a_case_of_a_reference_makes_the_same_arguments(sample):
    seen = []

    def kernel(*arguments):
        seen.append(digest(arguments))
        return kernels.looked_up(*arguments)

    for case in (sample["token"], sample["folder"] / sample["title"]):
        assert ulpcheck.replay(case, kernel, operator=kernels.looked_up).verdict == "pass"
    assert set(seen) == {sample["given"]}
