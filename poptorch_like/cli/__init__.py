"""The command line. Each module here with a `register(subparsers)` is a subcommand.

`register` adds a parser and calls its `set_defaults(run=function)`. The function takes the parsed
arguments and returns the exit status, or None for success.
"""

import argparse
import importlib
import pkgutil
import sys
from collections.abc import Sequence

from poptorch_like._version import __version__
from poptorch_like.options.errors import Error


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="poptorch-like", description="PopTorch's API without an IPU."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for found in pkgutil.iter_modules(__path__):
        module = importlib.import_module(f"{__name__}.{found.name}")
        if hasattr(module, "register"):
            module.register(subparsers)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run a subcommand and return its exit status."""
    parser = _parser()
    command_line = sys.argv[1:] if argv is None else argv
    arguments = parser.parse_args(command_line, argparse.Namespace(command_line=command_line))
    try:
        return arguments.run(arguments) or 0
    except Error as error:
        print(f"{parser.prog}: {error}", file=sys.stderr)
        return 1
