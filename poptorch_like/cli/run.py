"""`run`: a PopTorch program, unchanged."""

import argparse
import os
import re
import runpy
import sys
from typing import Any

from poptorch_like import compat
from poptorch_like.cli import poprun


def register(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "run",
        help="run a program that imports poptorch",
        usage="%(prog)s [-h] [FLAG ...] (SCRIPT | -m MODULE) [ARGUMENT ...]",
        description="Run a program as python would, with poptorch, the rest of Graphcore's SDK "
        "and apex resolving to poptorch_like, in its child processes too.",
        allow_abbrev=False,
    )
    parser.add_argument("-m", dest="is_module", action="store_true", help="name a module")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="the program and its arguments")
    poprun.add_flags(parser)
    parser.set_defaults(run=_run, refuse=parser.error)


def _run(arguments: argparse.Namespace) -> int:
    command, is_module = arguments.command, arguments.is_module
    # PopRun's command lines name the interpreter.
    if (
        command[1:]
        and not is_module
        and re.fullmatch(r"python[\d.]*", os.path.basename(command[0]))
    ):
        is_module = command[1] == "-m"
        command = command[1 + is_module :]
    if not command:
        arguments.refuse("name a script, as in: run train.py --epochs 3")
    program = command[0]
    if not is_module and not os.path.exists(program):
        arguments.refuse(f"there is no file {program!r}")
    if count := poprun.apply_flags(arguments):
        return poprun.start(count, arguments.command_line)
    compat.install()
    sys.argv = command
    try:
        with poprun.chosen_output(arguments):
            if is_module:
                sys.path.insert(0, os.getcwd())
                runpy.run_module(program, run_name="__main__", alter_sys=True)
            else:
                sys.path.insert(0, os.path.dirname(os.path.realpath(program)))
                runpy.run_path(os.path.abspath(program), run_name="__main__")
    except Exception as error:
        # The traceback starts in the program, as it would under python.
        trace = error.__traceback__
        while trace and trace.tb_frame.f_globals["__name__"] in (__name__, runpy.__name__):
            trace = trace.tb_next
        sys.excepthook(type(error), error.with_traceback(trace), trace)
        return 1
    return 0
