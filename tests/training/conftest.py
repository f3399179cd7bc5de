import pytest

from cas.app.observer import Observer
from cas.app.preparation import prepare
from cas.controller.budget import Budget, Meter
from cas.corpus.sources import DataSpec


@pytest.fixture(scope="session")
def materials(tiny_base, corpus_folder):
    def make(family="bert"):
        data = DataSpec(paths=(str(corpus_folder),))
        return prepare([str(tiny_base(family))], data, 0, Meter(Budget(1)), Observer()).materials[0]

    return make
