"""What every --json file has in common."""

import math
from collections.abc import Callable, Mapping
from typing import Any


def document(
    version: int, verdict: str, seed: int, body: Mapping[str, Any], spell: Callable[[float], Any] = str
) -> dict[str, Any]:
    """Strict JSON, in which `spell` gives what stands for a number that is not finite."""

    def strict(data: Any) -> Any:
        if isinstance(data, dict):
            return {key: strict(value) for key, value in data.items()}
        if isinstance(data, list | tuple):
            return [strict(each) for each in data]
        return spell(data) if isinstance(data, float) and not math.isfinite(data) else data

    return dict(strict({"format": version, "verdict": verdict, "seed": seed, **body}))
