"""All the checks and timings for a GPU, in under ten minutes and with no network.

    python -m benchmarks gpu                    # where CAS is installed, with `dev` and `ptb`
    python -m benchmarks gpu --pack build/gpu   # with a network: wheels and bert-tiny, 50 MB
    python -m benchmarks gpu --kit build/gpu    # where there are torch, pytest and their like

First the GPU's tests run, beside two real searches of bert-tiny on Penn Treebank, one under a
limit. Then `gpu_speed` times training and sampling. Each part has a time limit, and its whole
output is kept in `--logs`. `--device cpu` tries the script where there is no GPU.
"""

import argparse
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).parents[1]
WHEELS = """alembic annotated-doc annotated-types anyio chardet click colorlog filelock h11
httpcore2 httpx2 huggingface_hub idna jiwer Mako optuna platformdirs pydantic pydantic_core
RapidFuzz SQLAlchemy transformers treebank truststore typer typing-inspection
typing_extensions""".split()  # noqa: SIM905
"""What an image for PyTorch lacks, or has too old. Ray alone would be larger than all of them."""
OLDER_TORCH = """import torch
if torch.__version__ < "2.13":
    torch._int_mm = lambda rows, columns: rows.int() @ columns.int()
"""
"""An image's torch may be older than CAS allows, and lack a product that only the CPU uses."""
SEARCHES = {"search": {}, "search-limited": {"max_size": "3MB"}}
ALL_SECONDS = 570
TIMING_SECONDS = {"base": 35, "large": 40, "decoder": 20}
SHARES = {"first": 0.38, "base": 0.58, "large": 0.88, "decoder": 1}
"""By when each part must have ended. One that ends early leaves its time to the next."""


def pack(folder, python):
    """For Linux on x86-64, in the versions that CAS is tested with."""
    from cas.pretrained.hub import locate

    platforms = [f"--platform=manylinux_2_{minor}_x86_64" for minor in (34, 28, 27, 24, 17)]
    platforms += ["--platform=manylinux2014_x86_64", f"--python-version={python}"]
    flags = ["--no-deps", "--only-binary=:all:", "-c", ROOT / "constraints.txt", "-d", folder]
    pip("download", *platforms, *flags, *WHEELS)
    shutil.copytree(locate("bert-tiny").folder, folder / "bert-tiny", dirs_exist_ok=True)


def pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *map(str, arguments)], check=True)


def search(name, base, device, budget):
    """As a user's, but in one worker of its own where there is no Ray."""
    import cas
    from cas.run import study

    class Alone(study.Executor):
        def __init__(self, _, *given, **named):
            super().__init__("local", *given, **named)

        def become(self, kind):
            pass

    if not find_spec("ray"):
        study.Executor = Alone
    asked = {"data": "ptb", "device": device, "teacher": "none", "progress": False}
    found = cas.search(base, budget, study=name, **asked, **SEARCHES[name])
    if found["state"] != "finished":
        sys.exit(found["error"])
    errors = [trial["error"] for trial in found["trials"] if trial["state"] == "failed"]
    facts = {"trials": len(found["trials"]), "errors": errors, "size": found["best"]["size_bytes"]}
    facts |= {"test_perplexity": round(found["best"]["test"]["word_perplexity"], 1)}
    facts |= {"widths": found["best"]["architecture"]["widths"]}
    print(json.dumps({"part": name, "seconds": round(found["budget"]["spent_seconds"]), **facts}))
    sys.exit(bool(errors))


def run(logs, deadline, name, arguments):
    """Whether it passed, with no fast path dropped and no worker replaced."""
    began, log = time.monotonic(), logs / f"{name}.log"
    with log.open("w") as file:
        command = [sys.executable, "-u", *map(str, arguments)]
        child = subprocess.Popen(command, stdout=file, stderr=file, cwd=ROOT, process_group=0)
    try:
        outcome = "FAILED" if child.wait(deadline - began) else "passed"
    except subprocess.TimeoutExpired:
        outcome = "OUT OF TIME"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
    text = log.read_text(errors="replace")
    if faults := re.findall(r"^(?:Training goes on more slowly|A worker ).*", text, re.MULTILINE):
        outcome = "FAILED"
    results = re.findall(r"^(?:\{\"|FAILED |ERROR |\d+ (?:passed|failed)).*", text, re.MULTILINE)
    shown = [*results[-12:], *faults[:3]] or text.splitlines()[-3:]
    head = f"{name}: {outcome} in {time.monotonic() - began:.0f} s"
    print(head, *(f"  {line:.250}" for line in shown), sep="\n", flush=True)
    return outcome == "passed"


def parts(options, scratch, began):
    """Each group runs side by side, and the timings have the device to themselves."""
    device, base = options.device, options.kit / "bert-tiny" if options.kit else "bert-tiny"
    tests = ["-m", "pytest", "tests/training/test_cuda.py", "-q", "-rfE", "--tb=short"]
    tests += ["-k", "[cuda"] if device == "cuda" else ["-k", "[cpu", "-m", "not slow"]
    tests += [f"--numprocesses={min(8, os.cpu_count() // 3)}", f"--basetemp={scratch}/tests"]
    own = ["-m", "benchmarks.gpu", f"--device={device}", f"--budget={options.budget}"]
    searches = {name: [*own, "--search", name, base] for name in SEARCHES}
    ends = {n: began + options.seconds * (1 if options.only else s) for n, s in SHARES.items()}
    yield ends.pop("first"), {"tests": tests} | searches
    for shape, end in ends.items():
        # A loop that compiles for longer is left out, so that the others are still timed.
        patience = f"--start-seconds={end - time.monotonic() - TIMING_SECONDS[shape]}"
        yield end, {shape: ["-m", "benchmarks.gpu_speed", shape, f"--device={device}", patience]}


def main():
    began = time.monotonic()
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--pack", type=Path, metavar="FOLDER")
    parser.add_argument("--python", default="3.12", help="of the machine that it is packed for")
    parser.add_argument("--kit", type=lambda path: Path(path).resolve(), metavar="FOLDER")
    parser.add_argument("--logs", type=Path, default=ROOT / "build" / "gpu-logs")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--only", nargs="+", choices=["tests", *SEARCHES, *TIMING_SECONDS])
    parser.add_argument("--budget", default="100s", help="of each search")
    parser.add_argument("--seconds", type=float, default=ALL_SECONDS, help="for everything")
    parser.add_argument("--search", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.pack:
        return pack(options.pack, options.python)
    if options.search:
        return search(*options.search, options.device, options.budget)
    options.logs.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        site, passed = Path(scratch, "site"), []
        if options.kit:
            flags = ["--no-index", "--no-deps", "--no-compile", "--target", site]
            pip("install", *flags, *options.kit.glob("*.whl"))
            (site / "sitecustomize.py").write_text(OLDER_TORCH)
        roots = [site, *(ROOT / each for each in ("", "search_spaces", "workers", "api"))]
        os.environ.update(PYTHONPATH=os.pathsep.join(map(str, roots)), CAS_HOME=f"{scratch}/home")
        os.environ.setdefault("OMP_NUM_THREADS", "2")
        probe = ["-m", "benchmarks.gpu_speed", "peak", f"--device={options.device}"]
        if not run(options.logs, began + options.seconds, "device", probe):
            sys.exit(1)
        for deadline, commands in parts(options, scratch, began):
            wanted = {n: each for n, each in commands.items() if n in (options.only or commands)}
            with ThreadPoolExecutor(len(commands)) as pool:
                passed += pool.map(partial(run, options.logs, deadline), wanted, wanted.values())
    return sys.exit(not all(passed))


if __name__ == "__main__":
    main()
