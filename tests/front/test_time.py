"""`time=`, on a clock that the kernel's calls move."""

import pytest
import torch

import ulpcheck
from ulpcheck import api
from ulpcheck.props.search import budget


class Clock:
    now = 0

    def monotonic(self):
        return self.now

    def slow(self, function):
        def kernel(x):
            self.now += 1
            return function(x)

        return kernel


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(budget, "time", clock := Clock())
    monkeypatch.setattr(api, "monotonic", clock.monotonic)
    return clock


def test_the_dtypes_share_the_time_and_a_cut_is_a_warning(clock):
    with pytest.warns(ulpcheck.UncheckedWarning, match="the time ran out"):
        report = ulpcheck.verify("tanh", clock.slow(torch.tanh), dtype=["float32", "float64"], time=100)
    assert 65 < clock.now <= 100
    assert min(run.cases for run in report.runs) > 5


def test_shrinking_and_hints_fit_inside_it(clock):
    with pytest.raises(ulpcheck.Failure, match="output"):
        ulpcheck.verify("tanh", clock.slow(lambda x: x.tanh() * 1.001), time=100)
    assert clock.now <= 100


def test_the_settings_give_the_default(clock, tmp_path, monkeypatch):
    (tmp_path / "mine.toml").write_text("format = 3\ntime = 1000\n[profile.hasty]\ntime = 50")
    monkeypatch.setenv("ULPCHECK_SETTINGS", str(tmp_path / "mine.toml"))
    monkeypatch.setenv("ULPCHECK_PROFILE", "hasty")
    with pytest.warns(ulpcheck.UncheckedWarning, match="the time ran out"):
        ulpcheck.verify("tanh", clock.slow(torch.tanh))
    assert 30 < clock.now <= 50


@pytest.mark.parametrize("time", [0, -1, "30s", True, float("nan")])
def test_any_other_time_is_refused(time):
    with pytest.raises(ValueError, match="time must be a number of seconds"):
        ulpcheck.verify("tanh", time=time)
