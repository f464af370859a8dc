"""PopRun's part of `run`: its flags, and starting the instances of a job on this host."""

import argparse
import contextlib
import os
import shlex
import socket
import sys
from collections.abc import Iterator, Sequence
from itertools import pairwise

import torch

from poptorch_like.compat import instances, popdist
from poptorch_like.options.errors import Error

_HINTS = """
    --num-ilds --sync-type --numa-aware --process-placement --print-topology --host-subnet
    --vipu-server-host --vipu-server-port --vipu-server-timeout --vipu-cluster --vipu-allocation
    --vipu-partition --vipu-partition-attempts --update-partition --reset-partition
    --remove-partition --distribute-ssh-keys --synchronize-python-venv --synchronize-poplar-sdk
"""
_ON_EACH_HOST = "On each host, start `torchrun --nnodes N ... -m poptorch_like run`."
_ON_THE_LINE = "Give the flags on the command line."
_REFUSED = {
    "--host-file": _ON_EACH_HOST,
    "--instance-mpi-local-args": "Branch on popdist.getInstanceIndex() in the program.",
    "--autoreport-dir": "Set autoReport.directory in POPLAR_ENGINE_OPTIONS.",
    "--import-config": _ON_THE_LINE,
    "--export-config": _ON_THE_LINE,
    "--overwrite-config": _ON_THE_LINE,
}
_OFF = ("0", "no", "off", "false")


def add_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "PopRun's flags", "Those for IPUs and their network are hints."
    )
    for flag, meaning in {
        "--num-instances": "the processes to start (default: 1)",
        "--num-replicas": "the replicas of all of them together (default: one each)",
        "--ipus-per-replica": "what popdist.getNumIpusPerReplica() returns",
    }.items():
        group.add_argument(flag, type=_count, metavar="N", help=meaning)
    group.add_argument("--executable-cache-path", metavar="FOLDER", help="cache executables there")
    group.add_argument(
        "--only-output-from-instance",
        type=int,
        action="append",
        metavar="I",
        help="silence the others, but for an error that ends them",
    )
    group.add_argument(
        "--mpi-local-args",
        "--mpi-global-args",
        dest="mpi_words",
        type=shlex.split,
        action="extend",
        default=[],
        metavar="TEXT",
        help="each -x NAME=VALUE sets a variable",
    )
    hidden = argparse.SUPPRESS
    group.add_argument("-H", "--host", default="localhost", help=hidden)
    group.add_argument("--offline-mode", default="no", help=hidden)
    group.add_argument("-v", "--vv", "--verbose", "--very-verbose", action="count", help=hidden)
    group.add_argument(*_HINTS.split(), dest="hint", help=hidden)
    for flag in _REFUSED:
        group.add_argument(flag, dest=flag, help=hidden)


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"it must be a whole number above 0, got {text!r}")
    return int(text)


def apply_flags(flags: argparse.Namespace) -> int:
    """Set the environment that they ask for. Returns the number of processes still to start."""
    _refuse_unsupported(flags)
    running = instances.count()
    count = flags.num_instances or running
    replicas = flags.num_replicas or count
    if running > 1 and count != running:
        raise Error(f"--num-instances is {count}, but the launcher has started {running}.")
    if replicas % count:
        raise Error(
            f"{count} instances cannot share {replicas} replicas evenly.",
            fix="Make --num-replicas a multiple of --num-instances.",
        )
    if absent := set(flags.only_output_from_instance or ()) - set(range(count)):
        raise Error(f"--only-output-from-instance is {min(absent)}, but only {count} will run.")
    exports = (text for flag, text in pairwise(flags.mpi_words) if flag == "-x" and "=" in text)
    os.environ.update(text.split("=", 1) for text in exports)
    if flags.num_instances or flags.num_replicas or flags.ipus_per_replica:
        os.environ[popdist.REPLICAS_VARIABLE] = str(replicas)
        os.environ[popdist.IPUS_VARIABLE] = str(flags.ipus_per_replica or 1)
    if flags.executable_cache_path:
        os.environ["POPTORCH_CACHE_DIR"] = flags.executable_cache_path
    return count if count > running else 0


def _refuse_unsupported(flags: argparse.Namespace) -> None:
    refused = {flag: fix for flag, fix in _REFUSED.items() if getattr(flags, flag) is not None}
    if flags.host not in ("localhost", "127.0.0.1", socket.gethostname()):
        refused[f"--host {flags.host}"] = _ON_EACH_HOST
    if flags.offline_mode.lower() not in _OFF:
        refused["--offline-mode"] = "Call options.useOfflineIpuTarget() in the program."
    for flag, fix in refused.items():
        raise Error(f"PopRun's {flag} is not supported.", fix=fix)


def start(count: int, command_line: Sequence[str]) -> int:
    """Have `torchrun` run this command line of ours in each process. Returns the exit status."""
    from torch.distributed import run as torchrun  # The other commands should not wait for it.
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    # torchrun would leave each process one thread.
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, torch.get_num_threads() // count)))
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(variable, socket.if_indextoname(1))  # The loopback interface.
    store = _private_store()
    here = [f"--master-addr={store.host}", f"--master-port={store.port}"]
    here += [f"--nproc-per-node={count}"]
    try:
        torchrun.main([*here, "-m", "--", "poptorch_like", *command_line])
    except ChildFailedError as error:
        instance, failure = error.get_first_failure()
        print(f"Instance {instance} ended with status {failure.exitcode}.", file=sys.stderr)
        return max(failure.exitcode, 1)
    return 0


def _private_store() -> "torch.distributed.TCPStore":
    """torchrun shares a store that is open on its port. Its own would listen on every interface."""
    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    return torch.distributed.TCPStore(
        host, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach()
    )


@contextlib.contextmanager
def chosen_output(flags: argparse.Namespace) -> Iterator[None]:
    """Inside, an instance that `--only-output-from-instance` leaves out writes nothing."""
    chosen = flags.only_output_from_instance
    with contextlib.ExitStack() as undo:
        if chosen and instances.index() not in chosen:
            nowhere = undo.enter_context(open(os.devnull, "w"))
            for stream in (sys.stdout, sys.stderr):
                undo.callback(os.dup2, os.dup(stream.fileno()), stream.fileno())
                undo.callback(stream.flush)
                os.dup2(nowhere.fileno(), stream.fileno())
        yield
