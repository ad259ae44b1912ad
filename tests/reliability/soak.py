"""Repeats large calls hundreds of times, to find results that are only sometimes wrong.

Usage: soak.py DEVICE REPEATS GROUP...
"""

import sys

import torch
from soak_cases import GROUPS
from soak_check import faults


def _described(arguments):
    return ", ".join(
        f"{name} {list(value.shape) if torch.is_tensor(value) else value}"
        for name, value in arguments.items()
    )


def soak(device, repeats, groups):
    """Prints each fault as it is found, since the GPU may not survive it. Returns their number."""
    found = []

    def check(function, reference, grad, arguments, unordered=()):
        found.append(["the call raised"])
        try:
            found[-1] = faults(function, reference, grad, arguments, repeats, unordered)
        finally:
            if found[-1]:
                print(f"{grad.dtype}, {_described(arguments)}: {'; '.join(found[-1])}", flush=True)

    for group in groups:
        torch.manual_seed(0)
        for calls, dtype in GROUPS[group]:
            calls(device, dtype, check)
    print(f"{len(found)} calls, {repeats} times each; {sum(map(bool, found))} had faults")
    return sum(map(len, found))


if __name__ == "__main__":
    # Autograd's own thread aborts the process if it is still at work when Python exits.
    torch.autograd.set_multithreading_enabled(False)
    sys.exit(soak(sys.argv[1], int(sys.argv[2]), sys.argv[3:]) != 0)
