from importlib.util import find_spec
from pathlib import Path

collect_ignore = [] if find_spec("transformers") else ["watch.ipynb"]  # which downloads a model


def pytest_configure(config):
    if getattr(config.option, "nbval_sanitize_with", "") is None:
        config.option.nbval_sanitize_with = str(Path(__file__).with_name("sanitize.cfg"))


def pytest_collectstart(collector):
    """HTML holds plots, whose pixels depend on the machine. Its plain text twin is compared."""
    if hasattr(collector, "skip_compare"):
        collector.skip_compare += ("text/html",)
