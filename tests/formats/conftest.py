import re
import subprocess
import sys

import pytest

from cas.exporting.folder import save_export
from cas.model.model import Loaded
from tests.model.blends import with_random_blend
from tests.model.models import lexicon_of, pin, shaken, tunable


@pytest.fixture
def saved(tiny_base, tmp_path_factory):
    """Gives the export of a family's tiny model, as if trained."""

    def folder(family, blend=False, **choices):
        base = pin(tiny_base(family))
        model = shaken(tunable(base, **{"window": 8} | choices)).requires_grad_(False)
        path = tmp_path_factory.mktemp(family)
        save_export(path, Loaded(with_random_blend(model) if blend else model, lexicon_of(base)))
        return path

    return folder


@pytest.fixture
def run_cards():
    """Gives what the example on each folder's card prints, in a process that cannot import CAS."""

    def run(folders, barred=()):
        program = (
            f"import sys\nsys.modules.update(dict.fromkeys({['cas', 'cas_spaces', *barred]}))\n"
        )
        for folder in folders:
            example = re.search(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.S)[1]
            program += example.replace("THIS_FOLDER", str(folder))
        done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return list(map(float, done.stdout.split()))

    return run
