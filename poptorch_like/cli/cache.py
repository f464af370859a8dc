"""`cache list|size|clear`: looks after a folder of cached executables."""

import argparse
import datetime
import os
from typing import Any

from poptorch_like.options.errors import Error
from poptorch_like.reports.summary import size
from poptorch_like.runtime.cache import Cache, size_limit


def register(subparsers: Any) -> None:
    parser = subparsers.add_parser("cache", help="list, measure or clear the executable cache")
    parser.add_argument("action", choices=("list", "size", "clear"), nargs="?", default="list")
    parser.add_argument("folder", nargs="?", help="default: POPTORCH_CACHE_DIR")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    folder = arguments.folder or os.environ.get("POPTORCH_CACHE_DIR")
    if not folder:
        raise Error("No cache folder is set.", fix="Name one, or set POPTORCH_CACHE_DIR.")
    cache = Cache(folder)
    entries = cache.entries()
    total = f"{len(entries)} entries, {size(sum(status.st_size for _, status in entries))}"
    if arguments.action == "clear":
        try:
            cache.shrink_to(0)
        except OSError as error:
            raise Error(f"Cannot clear {cache.folder}: {error}.") from error
        print(f"Removed {total} from {cache.folder}")
        return
    if arguments.action == "list":
        for path, status in entries:
            used = datetime.datetime.fromtimestamp(status.st_mtime)
            print(f"{used:%Y-%m-%d %H:%M}  {size(status.st_size):>10}  {path.name}")
    print(f"{total} in {cache.folder}; the limit is {size(size_limit())}")
