"""Which of a build's kernels a GPU takes. It follows the driver's rules and `current_device()`."""

import os
import re
from collections.abc import Sequence

Capability = tuple[int, int]


def gpu_code(architectures: Sequence[str], gpu: Capability) -> str | None:
    """The code that the driver loads, out of entries like `8.0+PTX`. None if there is none."""
    usable = []
    for entry in architectures:
        ((major, minor, suffix, ptx),) = re.findall(r"^(\d+)\.(\d)([af]?)(\+PTX)?$", entry)
        built, name = (int(major), int(minor)), f"{major}{minor}{suffix}"
        if built > gpu or (suffix == "a" and built != gpu):
            continue
        if built[0] == gpu[0]:
            usable.append((built, f"sm_{name} code"))
        elif ptx and not suffix:
            usable.append((built, f"compute_{name} PTX, which the driver compiles at first use"))
    return max(usable)[1] if usable else None


def half_attention_kernel(architectures: Sequence[str], gpu: Capability) -> str:
    """The one for fp16 and bf16."""
    if gpu[0] != 9:
        return "sm80 (mma.sync)"
    if not any(entry.startswith("9.0") for entry in architectures):
        return "sm80 (mma.sync); a build for 9.0a would have the faster sm90"
    if os.environ.get("WARPMAX_ATTENTION_KERNEL") == "sm80":
        return "sm80 (mma.sync), forced by WARPMAX_ATTENTION_KERNEL"
    return "sm90 (TMA and wgmma)"
