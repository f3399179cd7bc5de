"""Searches on a real cluster of several nodes, each with a declared GPU."""

import ipaddress
import json
import os
import subprocess
import sys
from contextlib import chdir
from unittest.mock import patch

import psutil
import pytest
import ray
from typer.testing import CliRunner

import cas
from cas.cli.main import app
from cas.controller.budget import Meter
from cas.controller.costs import Cost
from cas.errors import InputError
from cas.files import cache_folder
from cas.records.studies import Hardware
from cas.run import jobs
from cas_workers.executors.cluster import keep_ray_on_loopback
from cas_workers.executors.interface import Executor
from tests import clusters, stand_in

pytestmark = pytest.mark.usefixtures("fresh_home")


@pytest.fixture(scope="module")
def cluster():
    with clusters.loopback_cluster(gpus=3) as started:
        yield started


@pytest.fixture
def search(cluster, tiny_base, corpus_folder):
    def run(budget="10min", **options):
        return cas.search(
            tiny_base(), budget, data=corpus_folder, ray_address=cluster.address, **options
        )

    return run


def test_nothing_listens_beyond_loopback_and_no_api_server_starts(cluster):
    family = psutil.Process().children(recursive=True)
    commands = [" ".join(child.cmdline()) for child in family]
    assert any("raylet" in command for command in commands)
    assert not any("dashboard/dashboard.py" in command for command in commands)
    for child in family:
        for socket in child.net_connections("tcp"):
            address = ipaddress.ip_address(socket.laddr.ip)
            assert (getattr(address, "ipv4_mapped", None) or address).is_loopback


def test_a_ray_without_the_method_that_we_replace_is_refused(monkeypatch):
    monkeypatch.delattr(ray._private.node.Node, "start_api_server")
    with patch.dict("os.environ"), pytest.raises(InputError, match="loopback"):
        keep_ray_on_loopback()


def test_ray_still_starts_its_api_server_through_that_method():
    code = "import inspect, ray._private.node as n; print(inspect.getsource(n.Node))"
    source = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    assert "self.start_api_server(" in source
    assert source.count("services.start_api_server(") == 1


@pytest.mark.slow
def test_real_trials_run_across_the_nodes(search, small_space):
    study = search(steps=2, workers=2, space=small_space)
    assert study["best"]["test"]["complete"]
    assert {trial["state"] for trial in study["trials"]} <= {"complete", "pruned"}


def test_a_round_fills_the_workers_and_device_time_sums_over_them(search, monkeypatch):
    held, hold = [], Meter.hold
    monkeypatch.setattr(
        Meter, "hold", lambda meter, count, **more: held.append(count) or hold(meter, count, **more)
    )
    with stand_in.workers(6, seconds=8):
        study = search("1gpu-hours")
    assert [trial["round"] for trial in study["trials"]] == [0, 0, 0, 1, 1, 1, 2]
    assert len({trial["peak_memory_bytes"] for trial in study["trials"][:3]}) > 1
    assert (max(held), held[-2]) == (3, 1)
    assert study["budget"]["spent_seconds"] > sum(t["device_seconds"] for t in study["trials"])


@pytest.mark.slow
def test_a_hung_worker_is_replaced_and_then_its_trial_fails(search, monkeypatch):
    monkeypatch.setattr(Cost, "patience_seconds", 1.5)
    with stand_in.workers(1, seconds=100):
        study = search(workers=1)
    assert [trial["state"] for trial in study["trials"]] == ["failed", "complete"]
    assert "hung" in json.dumps(study["trials"][0])


def test_more_workers_than_gpus_are_refused(search):
    with pytest.raises(InputError, match="--workers 3"):
        search(workers=4)


def test_a_home_that_the_nodes_do_not_share_is_refused(search, tmp_path, monkeypatch):
    # This path names a different folder in each process, as an unshared disk would on each node.
    monkeypatch.chdir(tmp_path)
    (cache_folder("") / "nodes").symlink_to("/proc/self/cwd")
    with pytest.raises(InputError, match="Mount one CAS_HOME"):
        search()


@pytest.mark.slow
def test_a_cluster_filters_as_one_process_does(cluster, cas, tiny_base, corpus_folder, tmp_path):
    lines = (corpus_folder / "train.txt").read_text().splitlines()
    (tmp_path / "in").mkdir()
    for shard in range(4):
        (tmp_path / f"in/{shard}.txt").write_text("\n".join(lines[shard:200:4]))
    flags = ["filter", str(tiny_base()), "in", "--keep", "30%", "--json"]
    there = {"cwd": tmp_path, "env": os.environ | {"RAY_ADDRESS": cluster.address}}
    spread = cas(*flags, "--out", "many", "--ray-address", "auto", **there)
    with chdir(tmp_path):
        alone = CliRunner().invoke(app, [*flags, "--out", "one"], catch_exceptions=False)
    assert json.loads(spread.stdout) == pytest.approx(json.loads(alone.stdout))
    one, many = ({f.name: f.read_text() for f in (tmp_path / n).iterdir()} for n in ("one", "many"))
    assert (many, len(many)) == (one, 4)


@pytest.mark.slow
def test_final_training_is_shared_where_it_pays(search, monkeypatch):
    kinds, submit = [], Executor.submit
    monkeypatch.setattr(jobs, "pays_in_parallel", lambda *_: True)
    monkeypatch.setattr(
        Executor, "submit", lambda e, *job: kinds.append(e.group) or submit(e, *job)
    )
    study = search(steps=2, workers=2, strategy="start", blend="none")
    assert (kinds, study["best"]["test"]["complete"]) == ([1, 2, 2], True)


@pytest.mark.slow
def test_a_node_that_has_only_just_died_is_not_counted():
    with clusters.loopback_cluster(gpus=2) as own:
        own.remove_node(next(iter(own.worker_nodes)), allow_graceful=False)
        with Executor("train", Hardware(ray_address=own.address)) as executor:
            assert executor.pool.workers == 1
