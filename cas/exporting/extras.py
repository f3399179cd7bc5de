"""What the ONNX format needs, which is not installed with CAS. It imports none of it."""

from importlib.util import find_spec

from cas.errors import InputError


def check_extra() -> None:
    if missing := [name for name in ("onnx", "onnxscript", "onnxruntime") if not find_spec(name)]:
        raise InputError(f"The onnx format needs {missing[0]}: pip install 'cas-lm[onnx]'.")
