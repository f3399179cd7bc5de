"""`cas serve` and `cas report`, neither of which imports torch or Ray unless given a model."""

import os
from pathlib import Path
from typing import Annotated

from typer import Option, Typer

from cas.cli import options
from cas.cli.output import errors, show

app = Typer()


@app.command()
def serve(
    host: Annotated[str, Option(help="Any address but loopback needs CAS_TOKEN.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    model: Annotated[
        str | None, Option(help="A study, an exported folder or a base, to score with.")
    ] = None,
    data_root: Annotated[
        Path | None, Option(metavar="DIR", help="The folder whose files requests may name.")
    ] = None,
    max_searches: Annotated[int, Option(min=0, help="How many may run at once.")] = 2,
    max_upload: Annotated[
        str, Option(help="The largest file that it takes. 0 takes none.")
    ] = "100MB",
    allow_origin: Annotated[
        list[str] | None, Option(metavar="URL", help="A site whose pages may call the models.")
    ] = None,
    device: options.Device = "auto",
    ray_address: options.RayAddress = None,
    storage: options.Storage = None,
) -> None:
    """Serve the dashboard and the REST API. If CAS_TOKEN is set, requests must bear it."""
    from pydantic import ByteSize

    import cas
    from cas.store.studies import open_studies
    from cas.values import from_json
    from cas_api import server
    from cas_api.data_root import DataRoot
    from cas_api.guards import read_origin
    from cas_api.launcher import Launcher
    from cas_api.service import ModelCache, Service

    token, root = os.environ.get("CAS_TOKEN", "").strip() or None, DataRoot.at(data_root)
    origins = tuple(read_origin(each, token) for each in allow_origin or ())
    upload_bytes = from_json(ByteSize, max_upload, "--max-upload")
    with server.listen(host, port, token) as listener, open_studies(storage) as studies:
        own = cas.load(model, device=device, storage=storage) if model else None
        service = Service(
            studies=studies,
            launcher=Launcher(studies, max_searches),
            models=ModelCache(studies, own, model or "", device),
            upload_bytes=upload_bytes,
            origins=origins,
            root=root,
            ray_address=ray_address,
            token=token,
        )
        errors.print(f"Serving {studies.database} at {server.address(listener)}", soft_wrap=True)
        server.run(service, listener)


@app.command()
def report(
    study: options.StudyName,
    out: Annotated[Path, Option(metavar="FILE.html", help="Where to write it.")],
    storage: options.Storage = None,
    as_json: options.AsJson = False,
) -> None:
    """Write a study's dashboard as one file that needs no server and no network."""
    from cas.store.studies import open_studies
    from cas_api.dashboard import write_report

    with open_studies(storage) as studies:
        write_report(studies, study, out)
    show({"study": study, "out": str(out)}, as_json, f"Wrote {out}.")
