"""Limits on cores and memory, and GPUs that cannot be used."""

import os
import signal

import psutil
import pytest
import torch

from cas import machine
from cas.errors import InputError
from cas.model import devices
from cas.records.studies import Hardware
from cas_workers.executors.interface import Executor
from cas_workers.executors.link import local_pool
from tests.executors.scripted import RUNNER, Scripted

GIB, QUOTA = 2**30, "cpu,cpuacct/cpu.cfs_quota_us"
V1 = {"cpu,cpuacct/cpu.cfs_period_us": "100000", "memory/memory.limit_in_bytes": str(2 * GIB)}
HOSTS = [
    ("0::/", {"cpu.max": "max 100000", "memory.max": "max"}, {}, 64, None),
    ("0::/", {"cpu.max": "250000 100000", "memory.max": str(GIB)}, {}, 2, GIB),
    ("0::/job/step", {"job/cpu.max": "50000 100000", "job/step/memory.high": str(GIB)}, {}, 1, GIB),
    ("4:cpu,cpuacct:/d/1\n3:memory:/d/1", V1 | {QUOTA: "400000"}, {}, 4, 2 * GIB),
    ("4:cpu,cpuacct:/", V1 | {QUOTA: "-1"}, {}, 64, None),
    ("", {}, {"SLURM_CPUS_PER_TASK": "3", "SLURM_MEM_PER_CPU": "512"}, 3, 1.5 * GIB),
    ("", {}, {"SLURM_CPUS_ON_NODE": "8", "SLURM_MEM_PER_NODE": "1024"}, 8, GIB),
    ("", {}, {"SLURM_MEM_PER_NODE": "0"}, 64, None),
]  # fmt: skip


@pytest.mark.parametrize(("membership", "files", "variables", "cores", "memory"), HOSTS)
def test_the_tightest_limit_counts(
    tmp_path, monkeypatch, membership, files, variables, cores, memory
):
    for name, text in (files | {"own": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "_MEMBERSHIP", tmp_path / "own")
    monkeypatch.setattr(os, "cpu_count", lambda: 128)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    monkeypatch.setattr(os, "environ", variables)
    assert machine.usable_cores() == cores
    assert devices.memory_bytes("cpu") == (memory or psutil.virtual_memory().total)


def test_torch_keeps_to_the_cores(monkeypatch):
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "1")
    torch.set_num_threads(2)
    devices.choose_device("cpu")
    assert torch.get_num_threads() == 1


def failing(message):
    def fail(*_, **__):
        raise RuntimeError(message)

    return fail


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Tesla K80")


@pytest.mark.usefixtures("gpu")
def test_counting_gpus_takes_none_from_the_workers(monkeypatch):
    monkeypatch.setattr(torch.cuda, "_lazy_init", failing("A context was made."))
    assert local_pool(Hardware(device="cuda")).workers == 2


@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize(
    ("error", "remedy"),
    [
        ("no kernel image is available for execution on the device", "built for the Tesla K80"),
        ("CUDA-capable device(s) is/are busy or unavailable", "Free it of other programs"),
    ],
)
def test_a_gpu_that_cannot_run_a_kernel_is_refused_with_a_remedy(monkeypatch, error, remedy):
    monkeypatch.setattr(torch, "ones", failing(f"CUDA error: {error}\nMore."))
    with pytest.raises(InputError, match=f"{remedy}, or use --device cpu"):
        devices.choose_device("auto")


def test_an_old_driver_is_named(monkeypatch, caplog):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(devices, "has_gpu_driver", lambda: True)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", failing("The NVIDIA driver is too old."))
    assert devices.choose_device("auto") == "cpu"
    assert "driver is too old. The CPU is used instead." in caplog.text
    with pytest.raises(InputError, match="too old"):
        devices.choose_device("cuda")


def test_an_executor_needs_no_call_that_windows_lacks(monkeypatch):
    for module, name in ((signal, "pthread_sigmask"), (os, "getuid"), (os, "sched_getaffinity")):
        monkeypatch.delattr(module, name)
    with Executor("local", Hardware(device="cpu"), RUNNER) as executor:
        assert executor.run(Scripted()).state == "complete"
    assert machine.usable_cores() >= 1
