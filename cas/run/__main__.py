"""`python -m cas.run NAME [SEED...]` drives a study that the service has stored as `starting`."""

import sys

from cas import clock

_BEGAN = clock.now()

if __name__ == "__main__":
    from cas.errors import InputError
    from cas.run.study import carry_out
    from cas.store.studies import open_studies

    try:
        with open_studies() as studies:
            carry_out(sys.argv[1], studies, clock.now() - _BEGAN, [*map(int, sys.argv[2:])])
    except InputError:
        sys.exit(2)
