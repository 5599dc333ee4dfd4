"""The ``torchlr`` command. Each command's module imports torch in ``run``, so help is instant."""

import argparse
import importlib
import sys
from collections.abc import Sequence

COMMANDS = ("demo", "reflect", "foreground")
"""Modules here, each with a docstring, ``add_arguments(parser)`` and ``run(arguments)``."""

INTERRUPTED = 130


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="torchlr", description="Low-rank decompositions of photos and video."
    )
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name in COMMANDS:
        module = importlib.import_module(f"{__name__}.{name}")
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status. Bad input is reported in one line."""
    arguments = build_parser().parse_args(argv)
    try:
        arguments.run(arguments)
    except (OSError, ValueError, MemoryError) as error:
        print("torchlr:", *(str(error) or "out of memory").splitlines(), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("torchlr: interrupted", file=sys.stderr)
        return INTERRUPTED
    return 0
