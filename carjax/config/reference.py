"""`python -m carjax.config.reference > docs/fields.md` writes the manual's list of fields."""

from collections.abc import Mapping
from itertools import groupby
from typing import Any

from carjax.config.defaults import CLASSIFIER, FIELDS, HEAD_FIELDS, HEADS, STRUCTURE, Field

INTRODUCTION = """# Config fields

Set any of these with `--config.FIELD=VALUE`, or in a config file. The defaults are those of the
`fast` recipe. No number may be negative. `python -m carjax.config.reference` writes this page from
[their definitions](../carjax/config/defaults.py).
"""


def reference() -> str:
    sections = [INTRODUCTION]
    for section, paths in groupby(FIELDS, lambda path: path.rpartition(".")[0]):
        sections += [f"## {section or 'Top level'}\n", _table({p: FIELDS[p] for p in paths})]
    settings = {**HEAD_FIELDS, "structure": STRUCTURE}
    sections += [
        "## heads\n",
        f"The heads are {', '.join(f'`{name}`' for name in HEADS)}. The last stands for every"
        " further column.\nThe table has the defaults of `head(kind)`. `classifier(kind)`, which"
        " `tree` is, differs in\n"
        + ", ".join(f"`{name}={_shown(value)}`" for name, value in CLASSIFIER.items())
        + ".\n",
        _table({f"heads.NAME.{name}": field for name, field in settings.items()}),
    ]
    return "\n".join(sections)


def _table(fields: Mapping[str, Field]) -> str:
    rows = ["| Field | Default | Allowed | Meaning |", "| --- | --- | --- | --- |"]
    for path, (default, meaning, allowed, _) in fields.items():
        shown = "" if default in (None, "") else f"`{_shown(default)}`"
        limit = ", ".join(allowed) if isinstance(allowed, tuple) else allowed or ""
        rows.append(f"| `{path}` | {shown} | {limit} | {meaning} |")
    return "\n".join(rows) + "\n"


def _shown(value: Any) -> str:
    return ",".join(map(str, value)) if isinstance(value, tuple) else str(value).lower()


if __name__ == "__main__":
    print(reference(), end="")
