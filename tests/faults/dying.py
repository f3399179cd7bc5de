"""`cas`, killed between its own commit and Optuna's, which no outside timing could hit.

python -m tests.faults.dying before|within|after TRIAL cas search ...
"""

import os
import runpy
import signal
import sys

from optuna.storages import RDBStorage

from cas.store.optuna_record import OptunaRecord

if __name__ == "__main__":
    when, number = sys.argv.pop(1), int(sys.argv.pop(1))
    record, set_value = OptunaRecord.record, RDBStorage.set_trial_intermediate_value

    def die_if(moment):
        if moment == when:
            os.kill(os.getpid(), signal.SIGKILL)

    def dying(optuna, trial, serving):
        if not (trial.finished and trial.number >= number):
            return record(optuna, trial, serving)
        die_if("before")
        RDBStorage.set_trial_intermediate_value = lambda *a: (set_value(*a), die_if("within"))
        record(optuna, trial, serving)
        return die_if("after")

    OptunaRecord.record = dying
    runpy.run_module(sys.argv.pop(1), run_name="__main__")
