"""The sections that download a chat model: its generation, and the training of an adapter.

Run as a module, it measures generation.
"""

import functools
import json
import os
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

import torch

import poptorch_like as poptorch
from benchmarks.contestants import EAGER, OURS
from benchmarks.section import Job, Result, Section, in_fresh_process
from benchmarks.timing import median_ratio, race

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_QUESTION = "Explain in a few paragraphs why the sky is blue by day and red at sunset."
_NEW_TOKENS, _STEPS = 64, 200
_EXAMPLE = Path(__file__).parent.parent / "examples" / "finetune_lora.py"
# Read on import, since each job moves the user's cache to an empty folder.
_CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
_DOWNLOADS = {"HF_HOME": os.environ.get("HF_HOME", str(_CACHE / "huggingface"))}


def _generation(job: Job) -> Result:
    arguments = (MODEL, job.name.removeprefix("generate-"), job.device, str(job.rounds))
    result: Result = in_fresh_process(__name__, arguments, _DOWNLOADS)
    return result


def _generation_row(result: Result) -> dict[str, str]:
    return {
        **{f"{name}, tokens/s": f"{result[name]:.1f}" for name in (OURS, EAGER)},
        "First call, s": f"{result['first_seconds']:.1f}",
        "Eager's tokens": f"{result['same_tokens']} of {_NEW_TOKENS}",
        "Speed-up": f"**{result['speedup']:.2f}x**",
    }


def main(name: str, dtype: str, device: str, rounds: str) -> None:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(name, dtype=getattr(torch, dtype)).to(device)
    prompt = AutoTokenizer.from_pretrained(name)(_QUESTION, return_tensors="pt").to(device)
    settings = {"min_new_tokens": _NEW_TOKENS, "max_new_tokens": _NEW_TOKENS, "do_sample": False}
    writers = {OURS: poptorch.inferenceModel(model), EAGER: model}
    steps = {k: functools.partial(x.generate, **prompt, **settings) for k, x in writers.items()}
    start = time.perf_counter()
    tokens = steps[OURS]()
    result: Result = {"first_seconds": time.perf_counter() - start}
    result["same_tokens"] = int((tokens == steps[EAGER]())[0, -_NEW_TOKENS:].cumprod(0).sum())
    times = race(steps, int(rounds))
    result |= {key: _NEW_TOKENS / statistics.median(each) for key, each in times.items()}
    speedup = median_ratio(times[EAGER], times[OURS])
    print(json.dumps(result | {"speedup": speedup}))


def _adapter(job: Job) -> Result:
    def trained(*flags: str) -> Result:
        arguments = ("--model", MODEL, "--steps", str(_STEPS), "--output", str(job.scratch))
        printed = subprocess.check_output(
            [sys.executable, _EXAMPLE, *arguments, *flags], env=os.environ | _DOWNLOADS, text=True
        )
        (seconds,) = re.findall(r"^Trained in (\S+) s", printed, re.M)
        losses = re.findall(r"^Step .* loss (\S+)", printed, re.M)
        return {"seconds": float(seconds), "losses": [*map(float, losses)]}

    return {OURS: trained(), EAGER: trained("--eager")}


def _adapter_row(result: Result) -> dict[str, str]:
    ours, eager = result[OURS], result[EAGER]
    gaps = (abs(a - b) for a, b in zip(ours["losses"], eager["losses"], strict=True))
    return {
        **{f"{name}, s": f"{each['seconds']:.0f}" for name, each in result.items()},
        "Loss, first to last": f"{ours['losses'][0]:.4f} to {ours['losses'][-1]:.4f}",
        "Largest gap to eager's": f"{max(gaps):.4f}",
        "Sooner": f"**{eager['seconds'] / ours['seconds']:.2f}x**",
    }


GENERATION = Section(
    f"Greedy generation of {_NEW_TOKENS} tokens with {MODEL}",
    _generation,
    _generation_row,
    ["generate-float32", "generate-bfloat16"],
    has_own_models=True,
    is_quick=False,
)
ADAPTER = Section(
    f"{_STEPS} steps of {_EXAMPLE.name} on the CPU, compilation included",
    _adapter,
    _adapter_row,
    ["lora"],
    has_own_models=True,
    is_quick=False,
)

if __name__ == "__main__":
    main(*sys.argv[1:])
