import pytest

from cas import library


@pytest.fixture
def search(tiny_base, corpus_folder, small_space, fresh_home, without_ray):
    """A search of a few very short trials, in a study named s."""
    usual = {"data": corpus_folder, "space": small_space, "steps": 2, "study": "s", "blend": "none"}
    return lambda **given: library.search(tiny_base(), "10min", **usual | given)
