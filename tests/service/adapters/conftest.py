import pytest

from tests.support.adapters import AdapterHarness


@pytest.fixture
def harness(service):
    return AdapterHarness(service.client, service.pipeline)
