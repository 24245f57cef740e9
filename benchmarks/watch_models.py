"""`watch` on a training step of pretrained models: its false alarms, the share of calls judged, and its cost.

python -m benchmarks.watch_models [MODEL[:MODE] ...] [--show] [--small]

Needs transformers, which downloads the weights. The text is Python's licence, and the images are
scikit-learn's two photographs.
"""

import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from sysconfig import get_path
from typing import Any

import numpy as np
import torch
import transformers

import ulpcheck
from benchmarks.running import peak_memory

MODELS = {
    "distilgpt2": "distilbert/distilgpt2",
    "smollm2": "HuggingFaceTB/SmolLM2-135M",
    "resnet": "microsoft/resnet-18",
}
MODES = ("float32", "bfloat16", "autocast")
# A CPU without bfloat16 instructions multiplies in it 50 times as slowly, so there it needs --small.
SEQUENCES, TOKENS, CROPS = (1, 32, 2) if "--small" in sys.argv else (2, 256, 16)


def loaded(name: str) -> tuple[Any, dict[str, torch.Tensor]]:
    if name == "resnet":
        from sklearn.datasets import load_sample_images

        photos = torch.from_numpy(np.stack(load_sample_images().images)).permute(0, 3, 1, 2) / 255
        crops = [photos[at % 2, :, 12 * at :, 25 * at :][:, :224, :224] for at in range(CROPS)]
        batch = {"pixel_values": (torch.stack(crops) - 0.45) / 0.225, "labels": torch.arange(CROPS)}
        return transformers.AutoModelForImageClassification.from_pretrained(MODELS[name]), batch
    text = Path(get_path("stdlib"), "LICENSE.txt").read_text("utf-8")
    ids = transformers.AutoTokenizer.from_pretrained(MODELS[name])(text[:6000], return_tensors="pt").input_ids
    batch = dict.fromkeys(["input_ids", "labels"], ids[0, : SEQUENCES * TOKENS].view(SEQUENCES, TOKENS))
    model = transformers.AutoModelForCausalLM.from_pretrained(MODELS[name], dtype=torch.float32)
    model.config.use_cache = False
    return model, batch


def training(name: str, mode: str) -> tuple[Any, Callable[[], None]]:
    model, batch = loaded(name)
    if mode == "bfloat16":
        model, batch = (
            model.bfloat16(),
            {k: x.bfloat16() if x.is_floating_point() else x for k, x in batch.items()},
        )
    optimizer = torch.optim.AdamW(model.train().parameters(), 1e-5)

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16) if mode == "autocast" else nullcontext():
            loss = model(**batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    return model, step


def measured(name: str, mode: str, is_shown: bool) -> bool:
    model, step = training(name, mode)
    step()  # which makes the optimiser's state
    with peak_memory() as plain_peak:
        start = time.perf_counter()
        step()
        plain = time.perf_counter() - start
    with peak_memory() as peak:
        start = time.perf_counter()
        with ulpcheck.watch(model) as report:
            step()
        watched = time.perf_counter() - start
    missed = sum(each.calls for each in report.runs[0].unjudged)
    calls = f"{report.cases + missed:,} | {report.cases / (report.cases + missed):.2%}"
    cost = f"{watched / plain:.1f} ({plain:.1f} s) | {peak[0] / plain_peak[0]:.2f}"
    print(
        f"{report}\n" * is_shown + f"| {name} | {mode} | {len(report.failures)} | {calls} | {cost} |",
        flush=True,
    )
    return report.verdict == "pass"


if __name__ == "__main__":
    print("| Model | Mode | False alarms | Calls | Judged | Time / the step's | Memory / the step's |")
    asked = [word.partition(":") for word in sys.argv[1:] if not word.startswith("--")] or [
        (x, "", "") for x in MODELS
    ]
    runs = [(name, each) for name, _, mode in asked for each in ([mode] if mode else MODES)]
    sys.exit(sum(not measured(*each, "--show" in sys.argv) for each in runs))
