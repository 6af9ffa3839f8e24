import pytest

from tests.support.doubles import open_block_service
from tests.support.review import ReviewHarness


@pytest.fixture
def catalog(migrated_store, files):
    """On each kind of store."""
    with open_block_service(files) as opened:
        yield ReviewHarness(*opened)


@pytest.fixture
def embedded_catalog(files, tmp_path):
    with open_block_service(files, data_dir=tmp_path / "data") as opened:
        yield ReviewHarness(*opened)
