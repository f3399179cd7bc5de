"""`python -m benchmarks NAME` runs one of these, and with --help explains it."""

import ast
import runpy
import sys
from pathlib import Path


def listed():
    """The first line of each script's docstring, by name. The other modules only serve them."""
    sources = {
        path.stem: path.read_text() for path in sorted(Path(__file__).parent.glob("[!_]*.py"))
    }
    return {
        name: ast.get_docstring(ast.parse(source)).splitlines()[0]
        for name, source in sources.items()
        if '__name__ == "__main__"' in source
    }


def main():
    benchmarks, name = listed(), "".join(sys.argv[1:2])
    if name in benchmarks:
        del sys.argv[1]
        runpy.run_module(f"benchmarks.{name}", run_name="__main__", alter_sys=True)
        return
    print(__doc__, *(f"  {each:12}{line}" for each, line in benchmarks.items()), sep="\n")
    if name not in ("", "--help"):
        sys.exit(f"There is no benchmark {name!r}.")


main()
