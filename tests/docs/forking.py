"""Runs `cas` and `python` for a real shell, without importing torch anew for each command.

    python -m tests.docs.forking SOCKET SPACE   imports everything, then forks for each command
    python tests/docs/forking.py SOCKET cas ... stands in for the command, with its input and output

Training is cut down to `STEPS` and the search space SPACE, and runs without Ray.
"""

import json
import os
import socket
import socketserver
import sys
import traceback
from functools import partial, wraps

STEPS = 1
_PRELOADED = (
    "cas.cli.main", "cas.exporting.writing", "cas.exporting.onnx.graph", "cas.inference.model",
    "cas.run.study", "cas_workers.executors.local", "torch._dynamo", "transformers.modeling_utils",
    "transformers.pipelines",
)  # fmt: skip


def ask(address, arguments):
    request = {"arguments": arguments, "folder": os.getcwd(), "environment": dict(os.environ)}  # noqa: PTH109
    with socket.socket(socket.AF_UNIX) as server:
        server.connect(address)
        socket.send_fds(server, [b"!"], [0, 1, 2])
        server.sendall(json.dumps(request).encode() + b"\n")
        return int(server.recv(16) or 1)


class _Server(socketserver.ForkingMixIn, socketserver.UnixStreamServer):
    space = ""


class _Command(socketserver.StreamRequestHandler):
    def handle(self):
        for number, descriptor in enumerate(socket.recv_fds(self.request, 1, 3)[1]):
            os.dup2(descriptor, number)
        request, status = json.loads(self.rfile.readline()), 0
        os.chdir(request["folder"])
        os.environ.update(request["environment"])
        program, *arguments = request["arguments"]
        try:
            {"cas": _cas, "python": _python}[program](arguments, self.server.space)
        except SystemExit as end:
            status = end.code or 0
        except Exception:
            traceback.print_exc()
            status = 1
        sys.stdout.flush()
        self.wfile.write(b"%d" % status)


def _cas(arguments, space):
    from cas.cli.main import main

    if arguments[0] in ("search", "train"):
        arguments += ["--steps", str(STEPS)]
    if arguments[0] == "search" and "--space" not in arguments:
        arguments += ["--space", space]
    sys.argv = ["cas", *arguments]
    main()


def _python(arguments, space):
    import cas

    flag, code = arguments
    assert flag == "-c"
    cas.search = wraps(cas.search)(partial(cas.search, steps=STEPS, space=space))
    cas.train = wraps(cas.train)(partial(cas.train, steps=STEPS))
    exec(code, {"__name__": "__main__"})


def serve(address, space):
    import gc
    from importlib import import_module

    from tests.without_ray import in_this_process

    gc.disable()
    for name in _PRELOADED:
        import_module(name)
    gc.freeze()
    gc.enable()
    with in_this_process(), _Server(address, _Command) as server:
        server.space = space
        print("ready", flush=True)
        server.serve_forever()


if __name__ == "__main__":
    if __spec__:
        serve(*sys.argv[1:])
    else:
        sys.exit(ask(sys.argv[1], sys.argv[2:]))
