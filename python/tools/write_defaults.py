"""Writes the `defaults` and `spellings` of each built-in family from its config class in the transformers library.

python python/tools/write_defaults.py
"""

import dataclasses
import json
import re
import tomllib
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from transformers.models.auto.configuration_auto import CONFIG_MAPPING

FILES = sorted((Path(__file__).resolve().parents[2] / "datasets/families").glob("*.toml"))
ROWS: dict[str, dict[str, Any]] = {name: row for path in FILES for name, row in tomllib.loads(path.read_text()).items()}


def ancestry(name: str) -> list[dict[str, Any]]:
    parents = ROWS[name].get("inherits", [])
    return [row for parent in ([parents] if isinstance(parents, str) else parents) for row in ancestry(parent)] + [
        ROWS[name]
    ]


def inline(table: dict[str, Any]) -> str:
    pairs = (f"{key} = {inline(v) if isinstance(v, dict) else json.dumps(v)}" for key, v in table.items())
    return "{ " + ", ".join(pairs) + " }" if table else "{}"


def lines_of(name: str) -> str:
    """Keeps the keys that a formula reads, and those that would be listed as unknown."""
    config, rows = CONFIG_MAPPING[name], ancestry(name)
    formulas = "\n".join(value for row in rows for value in row.values() if isinstance(value, str))
    read = set(re.findall(r"\$(\w+)", formulas))
    spellings = {usual: own for usual, own in config.attribute_map.items() if usual != own}
    read |= {other for pair in spellings.items() if read.intersection(pair) for other in pair}
    ignored = [pattern for row in rows for pattern in row.get("ignores", [])]
    defaults = {}
    for field in dataclasses.fields(config):
        value = field.default_factory() if callable(field.default_factory) else field.default
        matters = field.name in read or not any(fnmatchcase(field.name, pattern) for pattern in ignored)
        if matters and value not in (None, dataclasses.MISSING) and (value or field.name in read):
            defaults[field.name] = value
    spellings = {usual: own for usual, own in spellings.items() if own in read}
    return f"defaults = {inline(defaults)}\n" + (f"spellings = {inline(spellings)}\n" if spellings else "")


def with_lines(row: re.Match[str]) -> str:
    return row[0] + (lines_of(row[1]) if row[1] in CONFIG_MAPPING else "")


def main() -> None:
    for path in FILES:
        text = re.sub(r"^(defaults|spellings) = .*\n", "", path.read_text(), flags=re.MULTILINE)
        path.write_text(re.sub(r"^\[(.+)\]\ninherits = .*\n", with_lines, text, flags=re.MULTILINE))


if __name__ == "__main__":
    main()
