import pytest

from ulpcheck.props.process import worker


@pytest.fixture(scope="session", autouse=True)
def _workers_share_one_import_of_torch():
    """Many tests isolate a kernel."""
    with worker.shared():
        yield
