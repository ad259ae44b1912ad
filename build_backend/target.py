"""The environment that pip installs into, seen from inside its isolated build."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

_FACTS = Path(__file__).parents[1] / "cmake" / "torch_facts.py"


class Torch(NamedTuple):
    root: str
    version: str
    cuda: str  # empty for a CPU-only build


def _python() -> list[str]:
    """pip runs the target's own interpreter, and hides its packages with these two variables."""
    isolated = Path(os.environ.get("PYTHONPATH", "")).match("pip-build-env-*/site")
    unset = ["env", "-u", "PYTHONPATH", "-u", "PYTHONNOUSERSITE"] if isolated else []
    return [*unset, sys.executable]


def installed_torch() -> Torch | None:
    """The target's PyTorch. One that is broken stops the build, as another would not mend it."""
    probe = subprocess.run([*_python(), _FACTS], stdout=subprocess.PIPE, text=True)
    if probe.returncode:
        raise SystemExit(f"PyTorch is installed for {sys.executable}, but fails to import")
    facts = json.loads(probe.stdout)
    return Torch(facts["root"], facts["version"], facts["cuda"]) if facts else None


def python_with_torch() -> list[str]:
    """The command for a Python that imports the target's PyTorch, or else the build's own."""
    python = _python()
    return python if len(python) > 1 and installed_torch() else [sys.executable]
