"""A local Ray imports this in each worker as it starts, while Tune is still starting elsewhere."""

import os

from cas_workers.executors.cluster import RUNNER
from cas_workers.executors.link import load

load("cas_workers.executors.tune.searcher")
load(os.environ[RUNNER])
