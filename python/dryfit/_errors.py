"""The exceptions."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ._record import Result


class Error(Exception):
    """The base of dryfit's exceptions."""


class InputError(Error, ValueError):
    """A file or a setting cannot be used: what the command exits with 2 for."""

    def __init__(self, cause: str, place: str = "", help: str | None = None) -> None:
        super().__init__(cause, place, help)
        self.cause = cause
        """What is wrong."""
        self.place = place
        """The file, node or flag at fault; empty when no single place is."""
        self.help = help
        """What to do about it."""

    def __str__(self) -> str:
        return (f"{self.place}: " if self.place else "") + self.cause + (f"\n  help: {self.help}" if self.help else "")


class UsageError(InputError, TypeError):
    """The call has a keyword that the command does not take, or lacks one that it needs."""


class VerdictError(Error):
    """The verdict is against the plan. Only `Result.raise_for_verdict` raises this."""

    def __init__(self, result: Result) -> None:
        super().__init__(result)
        self.result = result
        """The whole result."""

    def __str__(self) -> str:
        return f"the verdict is against this plan\n\n{self.result}"
