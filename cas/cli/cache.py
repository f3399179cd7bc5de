"""`cas cache`."""

from typing import Annotated

from rich.filesize import decimal
from rich.table import Table
from typer import Argument, Option, Typer

from cas.cli import options
from cas.cli.output import show
from cas.errors import InputError

app = Typer()


@app.command()
def cache(
    kind: Annotated[list[str] | None, Argument(metavar="[KIND]...", show_default=False)] = None,
    clear: Annotated[bool, Option("--clear", help="Remove all that is not in use.")] = False,
    as_json: options.AsJson = False,
) -> None:
    """Show or clear what CAS can make again. CAS_CACHE_LIMIT bounds it."""
    from cas import caches
    from cas.files import cache_folder

    kinds, limit = tuple(kind or caches.KINDS), caches.limit_bytes()
    if unknown := set(kinds) - set(caches.KINDS):
        raise InputError(f"There is no cache {min(unknown)!r}: choose {', '.join(caches.KINDS)}.")
    freed = sum(each.size_bytes for each in caches.trim(0, kinds)) if clear else 0
    every, rows = caches.entries(), {}
    table = Table("Cache", "Entries", "In use", "Size", "Holds", box=None, pad_edge=False)
    for name in kinds:
        own = [each for each in every if each.path.parent.name == name]
        used, size = sum(each.in_use for each in own), sum(each.size_bytes for each in own)
        rows[name] = {"entries": len(own), "in_use": used, "size_bytes": size}
        table.add_row(name, str(len(own)), str(used), decimal(size), caches.KINDS[name])
    folder, total = cache_folder(""), sum(each.size_bytes for each in every)
    line = (
        f"Freed {decimal(freed)}. " * clear + f"{decimal(total)} of {decimal(limit)}, in {folder}"
    )
    figures = {"folder": str(folder), "size_bytes": total, "limit_bytes": limit}
    show(figures | {"freed_bytes": freed, "caches": rows}, as_json, table, line)
