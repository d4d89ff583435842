"""Self-contained HTML pages, and pieces of them for notebooks."""

import base64
from pathlib import Path
from typing import Any

import jinja2

from carjax.storage import write_bytes

TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("carjax.report"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
)
TEMPLATES.filters["inline"] = lambda content, kind: (
    f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
)


def write_page(path: Path, template: str, **values: Any) -> None:
    write_bytes(path, TEMPLATES.get_template(template).render(**values).encode())


def fragment(macro: str, shown: Any) -> str:
    """Renders one of pieces.html's macros, with the style that it needs."""
    return TEMPLATES.get_template("fragment.html").render(macro=macro, shown=shown)
