"""Runs the sweep. An unfiltered run also writes docs/operators.md."""

import argparse
import json
import multiprocessing
import re
import signal
import sys
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

import poptorch_like as poptorch
from tests.sweep import report, scope
from tests.sweep.compare import RESIZED, Outcome, Status
from tests.sweep.entries import DTYPES, ENTRIES, applies, run_entry

ROOT = Path(__file__).parents[2]
SECONDS_PER_ENTRY = 600


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.sweep", description=__doc__)
    parser.add_argument("names", nargs="*", help="regular expressions for whole entry names")
    parser.add_argument("--dtype", action="append", help=f"default: {', '.join(DTYPES)}")
    parser.add_argument("--samples", type=int, help="at most so many samples of each entry")
    parser.add_argument("--varying", action="store_true", help="compile with symbolic sizes")
    parser.add_argument("--resume", action="store_true", help="skip what the log holds")
    parser.add_argument("--retry", action="store_true", help="skip what the log holds as good")
    parser.add_argument("--log", type=Path, default=ROOT / "build" / "sweep.jsonl")
    return parser.parse_args()


def is_good(name, outcome):
    return outcome.status <= (Status.REFUSED if scope.left_out(name) else Status.PASS)


def _run_with_deadline(*task):
    signal.alarm(SECONDS_PER_ENTRY)
    return run_entry(*task)


def run_apart(tasks, *options):
    """Each task's outcome, from a worker process that is replaced when it dies."""
    pending = list(reversed(tasks))
    while pending:
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as worker:
            while pending:
                task = pending.pop()
                try:
                    yield task, worker.submit(_run_with_deadline, *task, *options).result()
                except BrokenProcessPool:
                    yield task, Outcome(Status.CRASH, "the process died or ran out of time")
                    break
                except Exception as error:
                    yield task, Outcome(Status.CRASH, repr(error))


def read_log(path):
    rows = map(json.loads, path.read_text().splitlines()) if path.exists() else ()
    return {(name, dtype): Outcome(Status[status], detail) for name, dtype, status, detail in rows}


def main():
    args = parse_arguments()
    poptorch.setLogLevel("OFF")
    names = [name for name in ENTRIES if re.fullmatch("|".join(args.names) or ".*", name)]
    tasks = [(n, dtype) for dtype in args.dtype or DTYPES for n in names if applies(n, dtype)]
    tasks = [task for task in tasks if not (args.varying and scope.left_out(task[0]))]
    logged = read_log(args.log) if args.resume or args.retry else {}
    outcomes = {
        task: logged[task]
        for task in tasks
        if task in logged and (not args.retry or is_good(task[0], logged[task]))
    }
    args.log.parent.mkdir(parents=True, exist_ok=True)
    with args.log.open("a") as log:
        pending = [task for task in tasks if task not in outcomes]
        for task, outcome in run_apart(pending, args.samples, args.varying):
            outcomes[task] = outcome
            print(json.dumps([*task, outcome.status.name, outcome.detail]), file=log, flush=True)
            if not is_good(task[0], outcome):
                print(outcome.status.name, *task, outcome.detail, flush=True)
    print(report.totals(outcomes))
    if args.varying:
        print(sum(outcome.detail == RESIZED for outcome in outcomes.values()), "pass", RESIZED)
    elif not args.names and not args.dtype:
        (ROOT / "docs" / "operators.md").write_text(report.page(outcomes, args.samples))
    return any(outcome.status > Status.REFUSED for outcome in outcomes.values())


if __name__ == "__main__":
    sys.exit(main())
