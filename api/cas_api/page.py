"""The HTML around the dashboard, which the server and the report share."""

import json
from importlib.util import find_spec
from pathlib import Path
from string import Template

STATIC = Path(__file__).parent / "static"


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
