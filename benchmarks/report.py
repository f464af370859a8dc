"""The benchmark's results as Markdown and as a chart."""

import platform
import re
from collections.abc import Mapping
from pathlib import Path

import onnxruntime
import torch
from matplotlib.figure import Figure

from benchmarks.section import Result, Section

Results = Mapping[str, Mapping[str, Result]]
"""By section, then by workload. A result that has an `error` has nothing else."""


def machine(device: str) -> dict[str, str | int]:
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return {
        "processor": named[1] if named else platform.machine(),
        **({"gpu": torch.cuda.get_device_name()} if device == "cuda" else {}),
        "threads": torch.get_num_threads(),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "onnxruntime": onnxruntime.__version__,
    }


def markdown(results: Results, sections: Mapping[str, Section], device: str) -> str:
    parts = [", ".join(f"{key}: {value}" for key, value in machine(device).items())]
    for key, by_workload in results.items():
        rows = [
            {"Workload": f"`{name}`"} | ({} if "error" in result else sections[key].row(result))
            for name, result in by_workload.items()
        ]
        columns = list(dict.fromkeys(column for row in rows for column in row))
        table = [columns, ["---"] + ["---:"] * (len(columns) - 1)]
        table += [[row.get(x, "" if len(row) > 1 else "failed") for x in columns] for row in rows]
        parts += [f"### {sections[key].title}", "\n".join(f"| {' | '.join(r)} |" for r in table)]
        found = (result.get("matmul_flops_per_second", {}) for result in by_workload.values())
        lines = (", ".join(f"{name} {rate / 1e9:.0f}" for name, rate in x.items()) for x in found)
        parts += (f"Matmuls, GFLOP/s: {line}." for line in dict.fromkeys(lines) if line)
    return "\n\n".join(parts) + "\n"


def chart(results: Results, path: Path) -> None:
    """One panel for each section that races the peers, if any has."""
    panels = {
        key: timed
        for key, by_workload in results.items()
        if (
            timed := {
                name: result for name, result in by_workload.items() if "fastest_peer" in result
            }
        )
    }
    if not panels:
        return
    height = 1.3 + 0.4 * max(map(len, panels.values()))
    figure = Figure(figsize=(5.5 * len(panels), height), layout="constrained")
    grid = figure.subplots(1, len(panels), squeeze=False)
    for axes, (key, timed) in zip(grid[0], panels.items(), strict=True):
        speedups = [result["speedup"] for result in timed.values()]
        spreads = [
            [
                abs(result["speedup_quartiles"][side] - result["speedup"])
                for result in timed.values()
            ]
            for side in (0, 1)
        ]
        bars = axes.barh(list(timed), speedups, xerr=spreads, height=0.6)
        labels = [f"{r['speedup']:.2f}x vs {r['fastest_peer']}" for r in timed.values()]
        axes.bar_label(bars, labels, padding=4, fontsize=8)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.invert_yaxis()
        axes.margins(x=0.5)
        axes.set(title=key.capitalize(), xlabel="Speed-up over the fastest peer, with quartiles")
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=120)
