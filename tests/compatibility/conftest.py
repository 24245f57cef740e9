import os

import pytest

pytest.register_assert_rewrite("tests.compatibility.helpers")


@pytest.fixture(autouse=True)
def _a_project_of_its_own(monkeypatch, tmp_path, pytestconfig):
    """An empty repository whose settings draw no cases, so that no test depends on what a seed draws."""
    for name in ("SEED", "PROFILE", "SETTINGS"):
        monkeypatch.delenv(f"ULPCHECK_{name}", raising=False)
    monkeypatch.setenv("PYTHONPATH", str(pytestconfig.rootpath), prepend=os.pathsep)
    monkeypatch.chdir(tmp_path)
    (tmp_path / ".git").mkdir()
    (tmp_path / "ulpcheck.toml").write_text("examples = 0")
