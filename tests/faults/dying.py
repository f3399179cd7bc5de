"""`cas`, killed between its own commit and Optuna's, which no outside timing could hit.

python -m tests.faults.dying before|within|after TRIAL cas search ...
"""

import os
import runpy
import signal
import sys

from cas.store.optuna_record import OptunaRecord

if __name__ == "__main__":
    when, number = sys.argv.pop(1), int(sys.argv.pop(1))
    name = "_add_results" if when == "within" else "record"
    write = getattr(OptunaRecord, name)

    def dying(*arguments):
        due = arguments[-1].finished and arguments[-1].number >= number
        if not due or when != "before":
            write(*arguments)
        if due:
            os.kill(os.getpid(), signal.SIGKILL)

    setattr(OptunaRecord, name, dying)
    runpy.run_module(sys.argv.pop(1), run_name="__main__")
