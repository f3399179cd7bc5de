"""Ask for a study and its trials ten times a second while a real search writes to SQLite.

python -m benchmarks.polling --budget 2min
"""

import argparse
import json
import os
import tempfile
import time
from collections import Counter

from tests.service import servers


def poll(client):
    """The statuses of the answers, and the study as it ended."""
    statuses, study, due = Counter(), {"state": "running"}, time.monotonic()
    while study["state"] in ("starting", "running"):
        answers = [client.get(servers.path("polled", *tail)) for tail in ((), ("trials",))]
        statuses.update(answer.status_code for answer in answers)
        study = answers[0].json() if answers[0].is_success else study
        due += 0.1
        time.sleep(max(0, due - time.monotonic()))
    return statuses, study


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budget", default="2min")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["CAS_HOME"] = folder
        with servers.as_command(CAS_STORAGE=f"sqlite:///{folder}/cas.db") as client:
            search = {"study": "polled", "base": "bert-tiny", "budget": options.budget}
            client.post("/api/v1/studies", json=search).raise_for_status()
            statuses, study = poll(client)
    trials = Counter(trial["state"] for trial in study["trials"])
    print(json.dumps({"statuses": statuses, "state": study["state"], "trials": trials}))


if __name__ == "__main__":
    main()
