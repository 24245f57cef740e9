import pytest

from ulpcheck.props.process import worker


@pytest.fixture(autouse=True, scope="package")
def _workers_share_one_import_of_torch():
    """A failure is also tried on torch's kernel, which for convolutions and group_norm takes a worker."""
    with worker.shared():
        yield
