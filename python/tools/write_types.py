"""Write the Python package's result and keyword types, from the schemas and flags of the installed package.

python python/tools/write_types.py
"""

import json
import keyword
import subprocess
import sys
import textwrap
from pathlib import Path
from typing import Any

from dryfit import _native

PACKAGE = Path(__file__).parents[1] / "dryfit"
COMMANDS = ["run", "inspect", "sweep", "plan", "serving"]
SCHEMAS = ["report", "inspect", "sweep", "plan", "serving", "serving-plans"]
# It decides the type of the result, so the function names it.
OWN_PARAMETER = "cheapest"
NOTICE = "Written by python/tools/write_types.py; do not edit."
SCALARS = {"boolean": "bool", "integer": "int", "number": "float", "string": "str", "null": "None"}
Schema = dict[str, Any]


def docstring(text: str) -> list[str]:
    """A docstring within a class, if there is any text."""
    lines = textwrap.wrap(" ".join(text.split()).replace("\\", "\\\\").replace('"', "'"), 108)
    if len(lines) > 1:
        return [f'    """{lines[0]}', *(f"    {line}" for line in lines[1:]), '    """']
    return [f'    """{line}"""' for line in lines]


def annotation(schema: Schema | bool, definitions: dict[str, Schema]) -> str:
    if not isinstance(schema, dict):
        return "Any"
    if "$ref" in schema:
        name = str(schema["$ref"]).rpartition("/")[2]
        return name if "properties" in definitions[name] else annotation(definitions[name], definitions)
    kinds = schema.get("type", [])
    choices = [annotation(choice, definitions) for choice in schema.get("anyOf") or schema.get("oneOf", [])]
    for kind in [kinds] if isinstance(kinds, str) else kinds:
        if kind == "array":
            choices.append(f"list[{annotation(schema.get('items', True), definitions)}]")
        elif kind == "object":
            choices.append(f"dict[str, {annotation(schema.get('additionalProperties', True), definitions)}]")
        else:
            choices.append(SCALARS[kind])
    return " | ".join(dict.fromkeys(choices)) or "Any"


def results() -> str:
    command = [sys.executable, "-m", "dryfit", "schema"]
    roots = [json.loads(subprocess.check_output([*command, name])) for name in SCHEMAS]
    definitions = {name: schema for root in roots for name, schema in root.get("$defs", {}).items()}
    definitions |= {root["title"]: root for root in roots}
    lines = [f'"""The results, whose attributes are their JSON keys. {NOTICE}"""', ""]
    lines += [
        "from __future__ import annotations",
        "",
        "from typing import Any",
        "",
        "from ._record import Record, Result",
    ]
    for name, schema in sorted(definitions.items()):
        if "properties" in schema:
            lines += ["", "", f"class {name}({'Result' if schema in roots else 'Record'}):"]
            lines += [*docstring(schema.get("description", name)), ""]
            for key, field in schema["properties"].items():
                lines += [f"    {key}: {annotation(field, definitions)}", *docstring(field.get("description", ""))]
    return "\n".join(lines) + "\n"


FLAGS_HEAD = f'''"""The keywords of each command, for editors and type checkers. {NOTICE}"""

from collections.abc import Iterable, Mapping
from os import PathLike
from typing import Any, TypeAlias, TypedDict

One: TypeAlias = str | float | PathLike[str] | None
Many: TypeAlias = One | Iterable[Any] | Mapping[str, Any]

class ModuleFlags(TypedDict, total=False):
    example_inputs: Any
    """For a torch.nn.Module: a tensor, a tuple of arguments, or a dict of keyword arguments"""
    dynamic_shapes: Any
    """For a torch.nn.Module: passed on to torch.export.export"""'''


def flags() -> str:
    lines = [FLAGS_HEAD]
    for command in COMMANDS:
        lines += ["", f"class {command.title()}Flags(ModuleFlags, total=False):"]
        for name, arity, text in _native.keywords(command):
            if name != OWN_PARAMETER:
                name += "_" * keyword.iskeyword(name)
                lines += [f"    {name}: {'bool' if arity == 'switch' else arity.title()}", *docstring(text)]
    return "\n".join(lines) + "\n"


def main() -> None:
    (PACKAGE / "results.py").write_text(results(), encoding="utf-8")
    (PACKAGE / "_flags.pyi").write_text(flags(), encoding="utf-8")


if __name__ == "__main__":
    main()
