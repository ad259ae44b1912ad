"""The demo, as a user runs it."""

import re
import subprocess
import sys
from pathlib import Path


def test_all_runs_learn_alike():
    script = Path(__file__).parents[2] / "examples" / "train_gpt.py"
    output = subprocess.check_output([sys.executable, script, "--steps", "6"], text=True)
    first, last = (float(re.search(rf"{row} loss +(\S+)", output)[1]) for row in ("first", "last"))
    assert last < first - 0.5
    assert float(re.search(r"at any step: (\S+)", output)[1]) < 0.01
    assert len(re.findall(r"[\d,]+ MiB", output)) == 3
