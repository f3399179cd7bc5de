"""Ray Train with gloo on the CPU, against one process."""

import ipaddress
import json
import signal
import time
from dataclasses import replace

import pytest

import cas
from cas.controller.budget import Meter
from cas.controller.planning.plan import pays_in_parallel
from cas.records.plans import Budget
from cas.records.studies import Hardware
from cas_workers.executors.interface import Executor
from cas_workers.jobs import Job
from tests.controller.world import World, workload
from tests.faults.scene import is_alive

pytestmark = pytest.mark.usefixtures("fresh_home", "without_ray")
STEPS = 120


@pytest.mark.slow
def test_a_group_trains_as_one_worker_through_a_loss_and_a_change_of_size(
    background, tiny_base, corpus_folder, tmp_path
):
    same = {"steps": STEPS, "rnn": "lstm:8@1", "dropout": 0, "blend": "none", "data": corpus_folder}
    flags = [word for key, value in same.items() for word in (f"--{key}", value)]
    flags += ["--base", tiny_base(), "--budget", "20min", "--out", tmp_path / "many"]
    running = background("train", *flags, "--study", "s", "--workers", 2, study="s")

    def training(view):
        return any(t["state"] == "running" and t["tokens"] for t in view["trials"])

    running.wait_until(training)
    for child in running.family:
        for socket in child.net_connections("tcp"):
            address = ipaddress.ip_address(socket.laddr.ip)
            assert (getattr(address, "ipv4_mapped", None) or address).is_loopback
    workers = [each for each in running.family if "RayTrainWorker" in " ".join(each.cmdline())]
    assert len(workers) == 2
    workers[-1].kill()
    running.wait_until(lambda _: not any(map(is_alive, workers)))
    time.sleep(2)  # The old group's last report arrives, and a new group takes longer to start.
    view = cas.status("s")
    tokens = (view["trials"] + view["waiting"])[0]["tokens"]
    running.wait_until(lambda view: training(view) and view["trials"][0]["tokens"] != tokens)
    running.process.send_signal(signal.SIGTERM)
    assert json.loads(running.process.communicate()[0])["state"] == "stopped"

    shared = cas.resume("s", workers=1)["best"]
    alone = cas.train(tiny_base(), "20min", tmp_path / "one", **same)
    assert shared["tokens_trained"] == alone["tokens_trained"]
    assert shared["test"]["nats"] == pytest.approx(alone["test"]["nats"], rel=1e-3)


@pytest.mark.slow
def test_the_error_of_a_worker_that_follows_is_told():
    runner = "tests.training.runners:with_a_failing_follower"
    with Executor("train", Hardware(device="cpu", workers=2), runner) as executor:
        executor.submit(7, Job(device="cpu"))
        while executor.running:
            reports = executor.poll()
    assert reports[-1][1].lost == "failed with AttributeError: 'str' object has no attribute 'job'"


def test_it_pays_only_where_time_is_scarce_and_a_step_outlasts_the_exchange():
    def pays(tokens=10**10, seconds=3600, gpus=8, one_machine=True):
        large = workload(depth=12, width=768, train_tokens=tokens, speed=2e13, gpu=True)
        plan = World("start", seconds, [replace(large, held_out_tokens=10**5)]).plan
        return pays_in_parallel(plan, plan.bases[0].start, gpus, one_machine)

    assert pays()
    assert not any([pays(tokens=10**6), pays(seconds=70), pays(gpus=1), pays(one_machine=False)])


def test_a_device_budget_is_charged_for_the_whole_group():
    now = [0.0]
    meter = Meter(Budget(100, "device"), now=lambda: now[0])
    meter.hold(1, group=4)
    now[0] = 5
    assert (meter.spent_seconds, meter.wall_seconds_left(1)) == (20, 20)
