"""Writes docs/torch-faults.md from the shipped known faults: python -m benchmarks.fault_page"""

from pathlib import Path

from ulpcheck.props import operators
from ulpcheck.props.verdicts.known import KnownFault

PAGE = Path(__file__).parent.parent / "docs" / "torch-faults.md"

_HEAD = """\
# Faults that ulpcheck finds in torch

A reproduction needs only `import torch` and `import torch.nn.functional as F`, and sets `got` and `right`
unless it raises.
The tests run each one where its device is. Run one that can crash in its own process.

The audit shows these as known and goes on past them. They never excuse your own kernel, even one that calls
torch. The full conditions are in `props/operators/faults/`, from which `python -m benchmarks.fault_page`
writes this page.

Where a looser contract is given, the result must still meet it. If that bound is too wide to see a gross
error, it excuses nothing by itself, and the error must be of a kind that the fault lists under `unseen`:

| Kind | The result is |
|---|---|
| `rounding` | within the looser bound for short sums |
| `drift` | off by less than 1/8, on values that are alike |
| `stall` | a sum that stopped growing, and kept its sign |
| `overflow` | infinite or NaN, where a step can overflow |
| `underflow` | off by half a subnormal step for each term, times the largest argument |
| `instability` | finite, where a step can overflow or divide by zero |
| `zero` | zero |
| `any` | anything else, as where a fault misreads memory or its outputs were not kept |

No kind but `zero` excuses a whole result of zeros on normal values, and none a negated one.
"""


_DEVICES = {
    "cpu": (
        "On the CPU",
        "Recorded on x86-64, on torch 2.13.0 and 2.14.1 unless one says otherwise.\n"
        "Those named `avx512-` need that instruction set.",
    ),
    "cuda": (
        "On CUDA",
        "Recorded from the outputs of one run, on torch 2.11.0 and an H100. Where one is marked\n"
        "unconfirmed, here and in reports, its reproduction has never run on a GPU, so its cause and its\n"
        "condition may be wrong. `make gpu-faults` runs the reproductions; see [GPUs](gpus.md).",
    ),
}


def _section(fault: KnownFault) -> str:
    dtype = fault.when.get("dtype", "any dtype")
    where = ", ".join(f"`{name}`" for name in fault.operators)
    where += f"; {dtype if isinstance(dtype, str) else ', '.join(dtype)}"
    looser = ", ".join(f"`{name}={value!r}`" for name, value in (fault.within or {}).items())
    facts = f"{where}{f'; within {looser}' if looser else ''}."
    facts += f" Only on torch `{fault.torch}`." * bool(fault.torch)
    facts += f" The reproduction raises `{fault.raises}`." * bool(fault.raises)
    summary = "**Unconfirmed.** " * (not fault.confirmed) + fault.summary
    return f"\n### {fault.id}\n\n{summary}\n\n{facts}\n\n```py\n{fault.reproduction.strip()}\n```\n"


def _chapter(device: str) -> str:
    faults = [each for each in operators.known_faults() if (each.devices[0] == "cuda") == (device == "cuda")]
    grave = [each for each in faults if each.within is None]
    title, provenance = _DEVICES[device]
    links = ", ".join(f"[{each.id}](#{each.id})" for each in grave)
    lead = (
        f"Of these {len(faults)}, a looser contract covers {len(faults) - len(grave)}. The others: {links}."
    )
    return f"\n## {title}\n\n{provenance}\n\n{lead}\n" + "".join(map(_section, faults))


def page() -> str:
    return _HEAD + "".join(map(_chapter, _DEVICES))


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
