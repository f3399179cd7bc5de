"""`python -m cas.run NAME [SEED...]` drives a study that the service has stored as `starting`."""

import sys

from cas import clock
from cas.errors import InputError
from cas.run import manage
from cas.store.studies import Studies, open_studies


def drive(studies: Studies, name: str, seeds: list[int], began: float) -> None:
    with studies.driving(studies.get(name).key) as held:
        # This imports torch. Until the lock is taken, the study looks stopped if the server dies.
        from cas.run.study import carry_out

        if (first := studies.get(name)).state != "starting":
            return
        is_finished = carry_out(studies, first, held, clock.now() - began)
    for seed in seeds:
        if is_finished:
            with studies.driving(key := manage.new_key()) as held:
                study = manage.create_sibling(studies, first, seed, key)
                is_finished = carry_out(studies, study, held, 0)


if __name__ == "__main__":
    try:
        with open_studies() as opened:
            drive(opened, sys.argv[1], [*map(int, sys.argv[2:])], clock.now())
    except InputError:
        sys.exit(2)
