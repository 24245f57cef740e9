"""A project's settings, its own known faults, and its corpus."""

import shutil
from pathlib import Path

import pytest
import torch

import ulpcheck
from tests.front import kernels
from tests.front.conftest import KERNELS, SAMPLES, cli, failure, refused
from tests.helpers import verify
from ulpcheck import settings
from ulpcheck.props import files
from ulpcheck.props.verdicts import known

SAMPLE = (SAMPLES / "ulpcheck.toml").read_text()
SLICED = {"layouts": ["sliced"], "shape": (range(1, 4), range(2, 6))}


def write(text, name="ulpcheck.toml"):
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())


def chosen(examples=None):
    return settings.chosen_examples(examples), settings.chosen_seed()


@pytest.mark.thorough
def test_an_argument_beats_the_environment_which_beats_a_profile_which_beats_the_file(monkeypatch):
    assert chosen() == (None, 0)
    write(SAMPLE)
    assert chosen() == (4, 12)
    monkeypatch.setenv("ULPCHECK_PROFILE", "nightly")
    assert chosen() == (7, 99)
    monkeypatch.setenv("ULPCHECK_SEED", "5")
    assert ulpcheck.verify("softmax", kernels.right, **SLICED).seed == 5
    assert cli("run", "softmax", "--dtype", "float32", "--shape", "2,2").out.startswith("ulpcheck: seed 5")
    assert ulpcheck.verify("softmax", kernels.right, seed=0, **SLICED).seed == 0
    assert chosen(200) == (200, 5)


def test_a_random_seed_is_one_for_the_process(monkeypatch):
    monkeypatch.setenv("ULPCHECK_SEED", "random")
    first = settings.chosen_seed()
    assert settings.chosen_seed() == first
    assert len({settings._random_seed.__wrapped__() for _ in range(4)}) > 1


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("heading", ["", "# coding: cp1252\n"])
@pytest.mark.parametrize("folder", ["°", "données", "±1 € §"])
def test_a_short_file_keeps_its_letters(folder, heading, encoding):
    write(f'{heading}folder="{folder}"'.encode(encoding))
    assert files.read_toml(Path("ulpcheck.toml")) == {"folder": folder}


@pytest.mark.parametrize(
    "saved",
    [
        SAMPLE.encode("utf-8-sig"),
        SAMPLE.replace("\n", "\r\n").encode("utf-8-sig"),
        SAMPLE.replace("\n", "\r").encode(),
        SAMPLE.encode("utf-16"),
        SAMPLE.replace(" ", "\N{NO-BREAK SPACE}").replace("format", "#"),
        f"# Zoë's\n{SAMPLE}".encode("cp1252"),
        SAMPLE.replace('"input.contiguous"', "input.contiguous").replace(
            '"input.elements"', "input.elements"
        ),
        SAMPLE.replace('["softmax"]', '"softmax"').replace("seed = 12", 'seed = "12"'),
    ],
    ids=["bom", "crlf", "cr", "utf-16", "no-break spaces", "cp1252", "dotted keys", "one name"],
)
def test_the_file_is_read_as_people_save_it(saved):
    write(saved)
    found = settings.current()
    (fault,) = known.read(found.faults, found.source)
    assert (found.seed, fault.operators) == (12, ["softmax"])
    assert fault.when == {
        "input.contiguous": False,
        "dtype": ["float32", "float16"],
        "input.elements": {"min": 2},
    }


def test_pyproject_serves_too_and_is_found_from_below(tmp_path, monkeypatch):
    write('[project]\nname = "mine"\n[tool.ulpcheck]\nseed = 3\nfolder = "build/cases"', "pyproject.toml")
    (tmp_path / "below").mkdir()
    write("not TOML, and not ours", "below/pyproject.toml")
    monkeypatch.chdir("below")
    monkeypatch.delenv("ULPCHECK_DIR")
    assert settings.chosen_seed() == 3
    assert failure("softmax", kernels.scaled).path.parent == tmp_path / "build" / "cases"


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("examples = 4", "exampels = 4", "unknown key 'exampels'; did you mean 'examples'"),
        ("examples = 4", "examples = '4'", "whole number"),
        ("examples = 7", "Examples = 7", "profile nightly: unknown key 'Examples'; did you mean 'examples'"),
        ("seed = 12", "seed = -1", "whole number"),
        ("seed = 12", "seed 12", "line 2"),
        ("seed = 12", "corpus = 'absent'", "is not a folder"),
        ("format = 1", "format = 4", "upgrade"),
        ("[[fault]]", "[[faults]]", "did you mean 'fault'"),
        ("[[fault]]", "[fault]", "double brackets"),
        ("outputs =", "output =", "fault ignores-strides: unknown key 'output'; did you mean 'outputs'"),
        ("kernels =", "# kernels =", "add kernels"),
        ('["softmax"]', "[1]", "a list of names"),
        ("{ min = 2 }", "{ minimum = 2 }", "did you mean 'min'"),
        ("{ min = 2 }", "{ min = '2' }", "must be numbers"),
        ("when =", "torch = '2.13'\nwhen =", "versions such as"),
        ("when =", "within = { acumulator = 'storage' }\nwhen =", "has no 'acumulator'"),
    ],
)
def test_a_mistake_in_the_file_is_named(old, new, words):
    write(SAMPLE.replace(old, new))
    message = refused("run", "softmax", "--dtype", "float32")
    assert "ulpcheck.toml" in message
    assert words in message


def test_a_users_fault_excuses_that_kernel_under_that_condition_alone():
    write(SAMPLE)
    report = ulpcheck.verify("softmax", kernels.ignores_strides, **SLICED)
    assert [each.known for each in report.known] == ["ignores-strides"]
    assert {row.verdict for row in report.rows} == {"known"}
    failure("softmax", lambda x: kernels.ignores_strides(x), **SLICED)
    near_miss = failure("softmax", kernels.ignores_strides, dtype="float64", **SLICED)
    assert "not known fault ignores-strides: dtype is 'float64'" in str(near_miss)


def test_a_misspelt_fact_excuses_nothing_and_is_named():
    write(SAMPLE.replace("input.contiguous", "input.contigous"))
    assert "no fact 'input.contigous'" in str(failure("softmax", kernels.ignores_strides, **SLICED))


def test_a_fault_is_excused_only_within_its_looser_bound():
    everywhere = SAMPLE.replace("ignores_strides", "*").rpartition("when")[0]
    write(everywhere + "within = { divide_ulps = 20000 }")
    assert ulpcheck.verify("softmax", kernels.scaled, backward=False, **SLICED).known
    assert "looser bound too" in str(failure("softmax", kernels.ignores_strides, backward=False, **SLICED))


def test_a_fault_that_is_gone_is_noted():
    write(SAMPLE.replace("ignores_strides", "right"))
    assert "ignores-strides did not reproduce" in str(ulpcheck.verify("softmax", kernels.right, **SLICED))


@pytest.fixture
def corpus():
    """One case, of bfloat16 along dim 0 with sliced rows, that no run below would draw."""
    keywords = {"shape": (3, 37), "layouts": ["sliced"], "dtype": "bfloat16"}
    found = failure("softmax", lambda x, dim: kernels.right(x), **keywords)
    Path("corpus/nested").mkdir(parents=True)
    shutil.copy(found.path, "corpus/nested")
    write("corpus = 'corpus'")


def first_shape(kernel=None, operator="softmax", **keywords):
    def spy(x, dim=-1):
        shapes.append(x.shape)
        return getattr(torch, operator)(x.double(), dim).to(x.dtype)

    shapes = []
    verify(operator, kernel(spy) if kernel else spy, **{"dtype": "bfloat16", "examples": 0, **keywords})
    return shapes[0]


@pytest.mark.parametrize("keywords", [{}, {"backward": False}, {"shape": (range(5), None)}])
def test_the_corpus_runs_first(corpus, keywords):
    assert first_shape(**keywords) == (3, 37)


@pytest.mark.sampled(4)
@pytest.mark.parametrize(
    "keywords",
    [
        {"operator": "log_softmax"},
        {"dtype": "float16"},
        {"layouts": "contiguous"},
        {"shape": (None, range(1, 9))},
        {"shape": (None,)},
        {"fixed": {"dim": -1}},
        {"kernel": lambda spy: lambda x: spy(x)},
    ],
    ids=lambda keywords: next(iter(keywords)),
)
def test_a_saved_case_that_the_settings_rule_out_is_left_out(corpus, keywords):
    assert first_shape(**keywords) != (3, 37)


def test_the_command_line_uses_the_corpus_and_names_a_damaged_file(corpus):
    write("half a file", "corpus/damaged.npz")
    assert "damaged.npz" in refused("run", "softmax", "--kernel", f"{KERNELS}:right")
