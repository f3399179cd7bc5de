import pytest

from cas.store.studies import open_studies


@pytest.fixture
def studies(storage):
    with open_studies(storage) as studies:
        yield studies
