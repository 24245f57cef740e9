"""Versions and hardware, for reports and case files."""

import os
import platform
from typing import Any

import hypothesis
import mpmath
import numpy as np
import torch

from ulpcheck.props.kernel import devices
from ulpcheck.version import __version__


def environment(device: str = "cpu") -> dict[str, Any]:
    libraries = {each.__name__: str(each.__version__) for each in (torch, np, mpmath, hypothesis)}
    hardware = {
        "system": f"{platform.system()} {platform.machine()}",
        "cpu": getattr(torch.cpu, "get_capabilities", dict[str, str])().get("cpu_name", platform.processor()),
        "cpu_capability": torch.backends.cpu.get_cpu_capability(),
        "cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
    }
    if torch.device(device).type == "cuda":
        hardware["gpu"] = torch.cuda.get_device_name(device)
    versions = {"python": platform.python_version(), "ulpcheck": __version__, **libraries}
    return {"versions": versions, "hardware": hardware, "flags": devices.flags(device)}
