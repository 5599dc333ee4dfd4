"""Solvers by name."""

import difflib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

if TYPE_CHECKING:
    from torchlr.core.solver import Solver

Registered = TypeVar("Registered", bound="type[Solver]")


class Entry(NamedTuple):
    solver: "type[Solver]"
    family: str


entries: dict[str, Entry] = {}


def register(name: str, family: str) -> Callable[[Registered], Registered]:
    """A class decorator that makes a solver available to `get_solver` under a new name."""

    def add(solver: Registered) -> Registered:
        if name in entries:
            raise ValueError(f"the name {name!r} belongs to {entries[name].solver.__name__}")
        entries[name] = Entry(solver, family)
        return solver

    return add


def list_solvers() -> list[str]:
    """The names that `get_solver` takes, sorted."""
    return sorted(entries)


def get_solver(name: str, **options: Any) -> "Solver":
    """A new solver by its name, with the keyword options of its class."""
    if name not in entries:
        close = difflib.get_close_matches(str(name).lower(), entries)
        hint = f"did you mean {' or '.join(close)}?" if close else "see torchlr.list_solvers()"
        raise ValueError(f"no solver is named {name!r}; {hint}")
    return entries[name].solver(**options)
