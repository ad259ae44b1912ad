"""Prints as JSON what the build must know of this interpreter's PyTorch; `{}` if it has none."""

import contextlib
import importlib.util
import json
import logging
import os
import sys
import warnings


def facts() -> dict[str, str]:
    if importlib.util.find_spec("torch") is None:
        return {}
    import torch
    from torch.utils import cpp_extension

    # A GPU whose driver is too old for this PyTorch is counted, but cannot be queried.
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    gpus = sorted({torch.cuda.get_device_capability(index) for index in range(count)})
    return {
        "root": torch.__path__[0],
        "version": str(torch.__version__),
        "cuda": torch.version.cuda or "",
        # conda's are outside the package, and it lists some that do not exist.
        "includes": ";".join(filter(os.path.isdir, cpp_extension.include_paths())),
        "gpus": " ".join(f"{major}.{minor}" for major, minor in gpus),
    }


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)  # cpp_extension reports on a toolkit that we may not use
    with contextlib.redirect_stdout(sys.stderr):
        found = facts()
    print(json.dumps(found))
