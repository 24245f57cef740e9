from dataclasses import replace

import pytest
import torch

from ulpcheck.props.search import boundary


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def own_corners(monkeypatch, examples):
    """In the quick profile, a run has the operator's own corners, and few of those that every one has."""
    if examples < 100:
        monkeypatch.setattr(boundary, "_affordable", lambda space: [*boundary._brief(space)][:3])
        monkeypatch.setattr(boundary, "_DEEP", [])
        themes = boundary.boundary_themes
        monkeypatch.setattr(boundary, "boundary_themes", lambda space: [*map(_smaller, themes(space))])


def _smaller(theme):
    return replace(theme, rows=min(theme.rows, 4))
