import pytest

from ulpcheck.props.process import worker


@pytest.fixture(scope="package", autouse=True)
def _workers_import_torch_once():
    with worker.shared():
        yield
