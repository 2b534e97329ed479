"""Typed, read-only views of the JSON that a command gives."""

from __future__ import annotations

import copy
import functools
import html
import json
import types
import typing
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from ._errors import Error, VerdictError

if TYPE_CHECKING:
    from typing_extensions import Self

    from ._native import Response


@functools.cache
def _hints(kind: type) -> dict[str, Any]:
    return typing.get_type_hints(kind)


def _typed(value: Any, hint: Any) -> Any:
    """Wraps each object within `value` in the record that `hint` names for it."""
    if value is None:
        return None
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):
        return _typed(value, arguments[0])
    if origin is list:
        return [_typed(item, arguments[0]) for item in value]
    if origin is dict:
        return {key: _typed(item, arguments[1]) for key, item in value.items()}
    return hint(value) if Record in getattr(hint, "__mro__", ()) else copy.deepcopy(value)


def _flattened(data: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in data.items():
        if isinstance(value, dict):
            # The report is what a row of a sweep or a search is about, so its keys stand bare.
            yield from _flattened(value, prefix if key == "report" else f"{prefix}{key}.")
        elif key == "devices" and isinstance(value, list):
            yield from _flattened({str(index): device for index, device in enumerate(value)}, f"{prefix}devices.")
        elif key != "report":
            yield prefix + key, value


class Record:
    """A JSON object whose keys are its attributes."""

    def __init__(self, data: dict[str, Any]) -> None:
        self.__dict__["_data"] = data

    if not TYPE_CHECKING:  # A type checker then reports a misspelled attribute.

        def __getattr__(self, name):
            if name not in self.__dict__.get("_data", ()):
                raise AttributeError(f"{type(self).__name__} has no attribute {name!r}", name=name, obj=self)
            return self.__dict__.setdefault(name, _typed(self._data[name], _hints(type(self)).get(name)))

    else:
        _data: dict[str, Any]

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"{type(self).__name__} is read-only")

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *self._data})

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and self._data == other._data

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._data,)

    def __repr__(self) -> str:
        plain = (f"{key}={value!r}" for key, value in self._data.items() if not isinstance(value, dict | list))
        return f"{type(self).__name__}({', '.join(plain)})"

    def to_dict(self) -> dict[str, Any]:
        """A copy of the JSON."""
        return copy.deepcopy(self._data)


class _Verdict(NamedTuple):
    text: str
    is_against: bool


class Result(Record):
    """What a command returns. It prints as the terminal's text, and shows as the page in a notebook."""

    _rows: ClassVar[tuple[str, ...]] = ("results", "plans")

    def __init__(self, data: dict[str, Any], verdict: _Verdict | None = None) -> None:
        super().__init__(data)
        self.__dict__.update(_verdict=verdict, _response=None)

    if TYPE_CHECKING:
        _verdict: _Verdict | None
        _response: Response | None

    @classmethod
    def _of(cls, response: Response, owned: object) -> Self:
        """`owned` is kept alive for as long as the result is."""
        for warning in response.warnings:
            warnings.warn(warning, stacklevel=4)
        result = cls(json.loads(response.json), _Verdict(response.text, response.is_against))
        result.__dict__.update(_response=response, _owned=owned)
        return result

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._data, self._verdict)

    def __str__(self) -> str:
        return self._verdict.text.rstrip() if self._verdict else repr(self)

    def raise_for_verdict(self) -> Self:
        """Raises `VerdictError` where the command would exit with 1. Otherwise returns the result."""
        if self._verdict is None:
            raise Error("only what a command itself returns has a verdict; read `fits` or `meets_limits` of this part")
        if self._verdict.is_against:
            raise VerdictError(self)
        return self

    def to_records(self, key: str | None = None) -> list[dict[str, Any]]:
        """Flat rows for `pandas.DataFrame`, with nested keys joined by dots.

        `key` names a list, such as `ops` or `nodes`. By default the rows are the results of a sweep, the plans of a
        search, or else this one result.
        """
        key = key or next((name for name in self._rows if self._data.get(name) is not None), None)
        rows = self._data.get(key) if key else [self._data]
        if not isinstance(rows, list) or not all(isinstance(row, dict) for row in rows):
            lists = [name for name, value in self._data.items() if isinstance(value, list) and value]
            choices = ", ".join(name for name in lists if isinstance(self._data[name][0], dict))
            raise KeyError(f"this result has no list of records named {key!r}; it has {choices}")
        return [copy.deepcopy(dict(_flattened(row))) for row in rows]

    def to_html(self) -> str:
        """The page that `html=` would write."""
        page = self._response.html() if self._response else None
        if page is None:
            raise Error("this result has no page: only what a command itself returns has one, until it is pickled")
        return page

    def _repr_html_(self) -> str:
        page = self._response.html() if self._response else None
        if page is None:
            return f"<pre>{html.escape(str(self))}</pre>"
        # A frame keeps the page's styles and scripts apart from the notebook's.
        return f'<iframe title="dryfit" style="width:100%;height:900px;border:0" srcdoc="{html.escape(page)}"></iframe>'
