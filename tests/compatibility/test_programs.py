"""Programs written against a release still run: its manual, its examples, and uses of its oracles."""

import runpy
from contextlib import suppress
from unittest.mock import patch

import pytest
import torch

import ulpcheck
from tests.compatibility.helpers import frozen, label, python

# No public setting shortens the boundary cases, so each `verify` in the others takes seconds.
QUICK = {"contracts", "watch", "swiglu"}


def programs(pattern):
    return [
        pytest.param(path, id=label(path), marks=() if path.stem in QUICK else pytest.mark.thorough)
        for path in frozen(pattern)
    ]


@pytest.mark.parametrize("path", programs("manual/*.py"))
def test_a_page_of_the_manual_runs(path):
    verify, failures = ulpcheck.verify, []

    def counting(*arguments, **keywords):
        try:
            return verify(*arguments, **keywords)
        except ulpcheck.Failure as failure:
            failures.append(failure)
            raise

    torch.manual_seed(0)
    with patch("ulpcheck.verify", counting):
        for name, value in runpy.run_path(str(path), run_name="manual").items():
            if name.startswith("test_") and not hasattr(value, "pytestmark"):
                with suppress(ulpcheck.Failure):
                    value()
    # A page that catches a Failure would also run to its end if there were none.
    assert len(failures) == sum(map(path.read_text().count, ["except ulpcheck.Failure", "# fails"]))


@pytest.mark.thorough
@pytest.mark.parametrize("path", programs("examples/*.py"))
def test_an_example_runs(path):
    """In a process of its own, since the current examples define operators of the same names."""
    printed = python(path)
    assert path.stem in printed
    assert "pass" in printed


@pytest.mark.parametrize("path", frozen("programs/*.py"), ids=label)
def test_a_program_runs_to_its_end(path, capsys):
    runpy.run_path(str(path))
    assert capsys.readouterr().out.endswith("done\n")
