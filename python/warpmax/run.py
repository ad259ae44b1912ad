"""Runs an unchanged script under `warpmax.enable()`, and reports what warpmax took."""

import argparse
import atexit
import os
import runpy
import sys
from pathlib import Path

from ._switch import enable


def main() -> None:
    parser = argparse.ArgumentParser("python -m warpmax.run", description=__doc__)
    parser.add_argument("--flash-attn", action="store_true", help="stand in for flash-attn too")
    parser.add_argument("--force", action="store_true", help="take calls whatever their speed")
    parser.add_argument(
        "command", nargs=argparse.PARSER, metavar="SCRIPT", help="and its arguments"
    )
    options = parser.parse_args()
    script = options.command[0]
    if not Path(script).is_file():
        parser.error(f"SCRIPT got {script}, which is no file")

    # As Python itself sets them for a script.
    sys.argv, sys.path[0] = options.command, str(Path(script).resolve().parent)
    switch = enable(flash_attn=options.flash_attn, force=options.force)
    if os.environ.get("RANK", "0") == "0":
        atexit.register(lambda: print(switch.report(), file=sys.stderr))
    runpy.run_path(script, run_name="__main__")


if __name__ == "__main__":
    main()
