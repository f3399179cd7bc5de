"""The dashboard's page: as the server gives it, and as a report with all that it needs inside."""

import base64
import hashlib
import json
import os
import re
import shlex
import time
from importlib.util import find_spec
from pathlib import Path
from string import Template

from cas.errors import InputError
from cas.files import home
from cas.outputs import Output, check_files, output_file
from cas.records.studies import Study
from cas.store.studies import Studies

STATIC = Path(__file__).parent / "static"
_RELATIVE_IMPORT = re.compile(r'from "\./([\w-]+\.js)"')


def page(head: str, data: object, sources: str, scripts: str) -> str:
    """`data` is for the page's scripts. `sources` and `scripts` are all that it may load."""
    policy = (
        f"default-src {sources}; script-src {scripts}; style-src 'self' 'unsafe-inline'; "
        "img-src data:; base-uri 'none'; form-action 'none'"
    )
    # With `<` escaped, no text can close the element that holds it.
    text = json.dumps(data, allow_nan=False).replace("<", "\\u003c")
    template = Template(Path(__file__).with_name("page.html").read_text(encoding="utf-8"))
    return template.substitute(policy=policy, head=head, data=text)


def plotly_file() -> Path:
    """Found without importing plotly, which is slow."""
    spec = find_spec("plotly")
    assert spec and spec.origin
    return Path(spec.origin).parent / "package_data" / "plotly.min.js"


def write_report(studies: Studies, name: str, out: Path) -> None:
    check_files([Output(out)])
    if out.is_file() and out.stat().st_size and not _is_report(out):
        raise InputError(f"{out} exists, and is not a report. Give --out another name.")
    study = studies.view(name)
    trials = sorted(study.trials + study.waiting, key=lambda trial: trial.number)
    whole = study.model_copy(update={"trials": trials, "waiting": []})
    data = _without_paths(whole.model_dump_json(), studies.get(name))
    html = _html(json.loads(data) | {"reported_at": time.time()})
    with output_file(Output(out)) as scratch:
        scratch.write_text(html, encoding="utf-8")


def _is_report(file: Path) -> bool:
    with file.open("rb") as opened:
        start = opened.read(2000)
    return b"<title>CAS</title>" in start and b'type="application/json" id="data"' in start


def _without_paths(data: str, study: Study) -> str:
    """A report is sent to others, who need only the names of the sender's files."""
    settings = study.settings
    out = settings.training and settings.training.out
    named = [*settings.bases, settings.teacher, *settings.data.paths, out]
    paths = (Path(each) for each in named if each and Path(each).is_absolute())
    folders = {home(), Path.home(), *(each.parent for each in paths)}
    for folder in sorted(folders, key=lambda each: -len(each.parts)):
        for form in (str(folder), shlex.quote(f"{folder} ")[1:-2]) if folder.name else ():
            data = data.replace(json.dumps(form + os.sep, ensure_ascii=False)[1:-1], "")
    return data


def _html(study: object) -> str:
    scripts = {
        "text/javascript": plotly_file().read_text(encoding="utf-8"),
        "importmap": json.dumps({"imports": _modules("report.js")}),
        "module": 'import "report.js";',
    }
    head = f"<style>{(STATIC / 'style.css').read_text(encoding='utf-8')}</style>"
    head += "".join(f'<script type="{kind}">{code}</script>' for kind, code in scripts.items())
    hashes = (_base64(hashlib.sha256(code.encode()).digest()) for code in scripts.values())
    allowed = " ".join(f"'sha256-{digest}'" for digest in hashes)
    return page(head, study, sources="'none'", scripts=f"data: {allowed}")


def _modules(entry: str) -> dict[str, str]:
    """`entry` and all that it imports, as data URLs. Those have no folder, so names go bare."""
    urls: dict[str, str] = {}
    wanted = [entry]
    while wanted:
        if (name := wanted.pop()) not in urls:
            code = (STATIC / name).read_text(encoding="utf-8")
            wanted += _RELATIVE_IMPORT.findall(code)
            bare = _RELATIVE_IMPORT.sub(r'from "\1"', code)
            urls[name] = f"data:text/javascript;charset=utf-8;base64,{_base64(bare.encode())}"
    return urls


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()
