"""The GPU benchmark, tried on the CPU."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

# Every dependency of CAS that installing torch and transformers does not bring.
ABSENT = (
    "alembic chardet fastapi jiwer optuna platformdirs plotly psutil pyarrow "
    "pydantic ray requests sentencepiece sqlalchemy uvicorn"
)


@pytest.mark.slow
def test_it_needs_only_torch_and_transformers():
    program = (
        f"import sys; sys.modules.update(dict.fromkeys({ABSENT.split()}));"
        "from benchmarks.gpu import main; main()"
    )
    flags = ["--device", "cpu", "--shapes", "--seconds", "0.01"]
    output = subprocess.check_output(
        [sys.executable, "-c", program, *flags], cwd=Path(__file__).parents[1], text=True
    )
    assert [json.loads(line)["outcome"] for line in output.splitlines()] == ["passed", "passed"]
