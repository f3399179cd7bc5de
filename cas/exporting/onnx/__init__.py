"""The `onnx` format. Only `graph` imports the packages of the `onnx` extra."""

from importlib.util import find_spec

from cas.errors import InputError

ONNX_FILE, STEP_FILE = "model.onnx", "step.onnx"


def check_extra() -> None:
    if missing := [name for name in ("onnx", "onnxscript", "onnxruntime") if not find_spec(name)]:
        raise InputError(f"The onnx format needs {missing[0]}: pip install 'cas-lm[onnx]'.")
