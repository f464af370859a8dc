"""Lists the launches of a training step for CUDA, by the bytes that they move. It needs no GPU."""

import argparse
from collections import Counter

from benchmarks.launches import Launch, count, launches_of
from benchmarks.workloads import MIXED, checked_name


def _lines(launches: list[Launch], top: int, in_order: bool) -> list[str]:
    """Launches that differ only in their origin share a line, unless they are listed in order."""
    if in_order:
        rows = [(launch, 1) for launch in launches]
    else:
        first = {launch[:3]: launch for launch in reversed(launches)}
        times = Counter(first[launch[:3]] for launch in launches)
        ranked = sorted(times.items(), key=lambda row: -row[0].bytes * row[1])
        rows = ranked[:top] + [row for row in ranked[top:] if row[0].is_starved]
    return [f"{'MB in all':>10} {'times':>5} {'blocks':>7}"] + [
        f"{launch.bytes * repeats / 1e6:10.1f} {repeats:5} {launch.blocks or '':7}"
        f"{'!' if launch.is_starved else ' '} {launch.name}  {launch.origin}"
        for launch, repeats in rows
    ]


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.launches",
        description=__doc__,
        epilog="A ! marks a kernel that moves megabytes on few blocks.",
    )
    parser.add_argument(
        "workloads", nargs="*", type=checked_name, help="such as encoder, or llama:batch=4"
    )
    parser.add_argument("--side", choices=["ours", "inductor"], default="ours")
    parser.add_argument("--top", type=int, default=25, help="lines to list (default: 25)")
    parser.add_argument("--in-order", action="store_true", help="list every launch as it runs")
    args = parser.parse_args()
    for name in args.workloads or MIXED:
        result = count(args.side, name)
        launches = launches_of(result)
        moved = sum(launch.bytes for launch in launches)
        print(f"{name}: {len(launches)} launches, {moved / 1e9:.3g} GB")
        if "seconds" in result:
            print(
                "Compiled from cold in {seconds:.1f} s ({cpu_seconds:.1f} s of CPU)".format(
                    **result
                )
            )
        print(*_lines(launches, args.top, args.in_order), "", sep="\n", flush=True)


if __name__ == "__main__":
    main()
