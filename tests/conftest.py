import pytest

from ulpcheck.props.process import worker


@pytest.fixture(scope="session", autouse=True)
def _workers_share_one_import_of_torch():
    """A failure is also tried on torch's own kernel, which may take a worker."""
    with worker.shared():
        yield
