import pytest

from cas.store.studies import open_studies
from tests.service.servers import in_thread


@pytest.fixture
def studies(fresh_home):
    with open_studies() as opened:
        yield opened


@pytest.fixture
def client(studies):
    with in_thread(studies) as connected:
        yield connected
