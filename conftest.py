"""Profiles for this repository's tests: `--hypothesis-profile quick` (the default), `thorough` or `soak`."""

import itertools
import os
from collections import defaultdict

import hypothesis
import pytest

pytest_plugins = ["pytester"]

if "PYTEST_XDIST_WORKER" in os.environ:  # the workers already use every core; torch reads this as it loads
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

# Examples for a property test of our own code, and cases drawn by each run of ulpcheck itself.
PROFILES = {"quick": (40, 10), "thorough": (1000, 1000), "soak": (20_000, 20_000)}

for name, (max_examples, _) in PROFILES.items():
    hypothesis.settings.register_profile(
        name,
        max_examples=max_examples,
        derandomize=name == "quick",
        database=None,
        deadline=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
hypothesis.settings.load_profile("quick")


def profile(config):
    return config.getoption("--hypothesis-profile") or "quick"


def pytest_configure(config):
    config.addinivalue_line("markers", "thorough: too slow for the quick profile")
    config.addinivalue_line("markers", "sampled(n): the quick profile takes one in n of its parameters")


def pytest_collection_modifyitems(config, items):
    def is_quick(item):
        if item.get_closest_marker("thorough"):
            return False
        sampled = item.get_closest_marker("sampled")
        return not sampled or next(counters[item.path, item.originalname]) % sampled.args[0] == 0

    if profile(config) == "quick":
        counters = defaultdict(itertools.count)
        kept = {item: is_quick(item) for item in items}
        config.hook.pytest_deselected(items=[item for item in items if not kept[item]])
        items[:] = [item for item in items if kept[item]]


@pytest.fixture
def examples(request):
    """How many cases a run of ulpcheck draws under this profile."""
    return PROFILES.get(profile(request.config), PROFILES["quick"])[1]


@pytest.fixture(autouse=True)
def _case_files_go_to_a_temporary_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("ULPCHECK_DIR", str(tmp_path / "cases"))


@pytest.fixture
def small_tiles(monkeypatch):
    """The screen's memory follows its tiles and threads. With these, a modest tensor shows it bounded."""
    monkeypatch.setattr("ulpcheck.oracles.engine.tiling.TILE", 2**15)
    monkeypatch.setattr("ulpcheck.oracles.engine.tiling.THREADS", 1)
