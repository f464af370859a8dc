"""Times poptorch_like against its peers on one device, and writes JSON, Markdown and a chart."""

import argparse
import itertools
import json
import os
import sys
import tempfile
import time
import traceback
from pathlib import Path

from benchmarks import (
    backend,
    fresh,
    launches,
    loading,
    loops,
    pipeline,
    pretrained,
    report,
    sizes,
    sparse,
    speed,
)
from benchmarks.section import Job, Result, Section
from benchmarks.workloads import DEFAULTS, checked_name
from poptorch_like.runtime.devices import cuda

# In running order. A new section is a new entry; the first needs the caches still empty.
SECTIONS = {
    "first-step": fresh.FIRST_STEP,
    "training": speed.TRAINING,
    "architectures": speed.ARCHITECTURES,
    "inference": speed.INFERENCE,
    "backend": backend.BACKENDS,
    "memory": fresh.MEMORY,
    "sizes": sizes.SIZES,
    "loops": loops.LOOPS,
    "embeddings": sparse.EMBEDDINGS,
    "experts": sparse.EXPERTS,
    "generation": pretrained.GENERATION,
    "lora": pretrained.ADAPTER,
    "pipeline": pipeline.PIPELINE,
    "loading": loading.LOADING,
    "launches": launches.LAUNCHES,
}


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "--sections",
        nargs="+",
        choices=SECTIONS,
        default=[key for key, each in SECTIONS.items() if each.is_quick],
    )
    parser.add_argument(
        "--workloads", nargs="+", type=checked_name, help="such as mlp, or llama:batch=4,width=256"
    )
    parser.add_argument(
        "--device", choices=DEFAULTS, default="cpu", help="cuda adds large and bfloat16 workloads"
    )
    parser.add_argument("--rounds", type=int, default=9, help="timed rounds (default: 9)")
    parser.add_argument(
        "--out", type=Path, default=Path("build/benchmark"), help="folder (default: %(default)s)"
    )
    args = parser.parse_args()
    if args.rounds < 2:
        parser.error("a spread needs at least 2 rounds")
    if args.device == "cuda":
        # float32 means the same for every contestant. Left alone, each has its own rule for TF32.
        os.environ["NVIDIA_TF32_OVERRIDE"] = "0"
        if problem := cuda.problem():
            parser.error(f"cannot use cuda: {problem}")
    return args


def _measured(key: str, section: Section, job: Job) -> Result:
    """One failure does not cost the rest of a long run."""
    start = time.perf_counter()
    try:
        result = section.measure(job)
        outcome = section.row(result)
    except Exception as error:
        traceback.print_exc()
        result = outcome = {"error": repr(error)}
    print(f"{job.name}, {key} ({time.perf_counter() - start:.0f} s): {outcome}", file=sys.stderr)
    return result


def main() -> int:
    args = _arguments()
    args.out.mkdir(parents=True, exist_ok=True)
    keys = (key for key, each in SECTIONS.items() if not (args.workloads and each.has_own_models))
    results: dict[str, dict[str, Result]] = {key: {} for key in keys if key in args.sections}
    chosen = {
        key: args.workloads or SECTIONS[key].workloads or DEFAULTS[args.device] for key in results
    }
    with tempfile.TemporaryDirectory() as scratch:
        for name in dict.fromkeys(itertools.chain(*chosen.values())):
            job = Job(name, args.rounds, Path(tempfile.mkdtemp(dir=scratch)), args.device)
            os.environ.update(job.caches)
            for key in (key for key in results if name in chosen[key]):
                results[key][name] = _measured(key, SECTIONS[key], job)
                data = {"machine": report.machine(args.device), "results": results}
                (args.out / "benchmark.json").write_text(json.dumps(data, indent=1) + "\n")
    tables = report.markdown(results, SECTIONS, args.device)
    (args.out / "benchmark.md").write_text(tables)
    report.chart(results, args.out / "benchmark.png")
    print(tables)
    return any("error" in result for each in results.values() for result in each.values())


if __name__ == "__main__":
    sys.exit(main())
