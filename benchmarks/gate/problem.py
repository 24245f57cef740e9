"""What is handed to `verify`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from benchmarks.zoo.entry import Kernel


@dataclass(frozen=True)
class Problem:
    reference: Kernel
    kernel: Kernel
    example: tuple[Any, ...] | dict[str, Any]
    keywords: Mapping[str, Any] = field(default_factory=dict)
