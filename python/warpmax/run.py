"""Runs an unchanged script under `warpmax.enable()`, and reports what warpmax took."""

import argparse
import atexit
import builtins
import os
import sys
import types
from pathlib import Path

from ._switch.spawned import enable_here_and_in_spawned


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m warpmax.run", description=__doc__, allow_abbrev=False
    )
    parser.add_argument("--flash-attn", action="store_true", help="stand in for flash-attn too")
    parser.add_argument("--force", action="store_true", help="take calls whatever their speed")
    parser.add_argument(
        "command", nargs=argparse.PARSER, metavar="SCRIPT", help="and its arguments"
    )
    options = parser.parse_args()
    command = options.command[options.command[0] == "--" :]
    script = command[0]
    if not Path(script).is_file():
        parser.error(f"SCRIPT got {script}, which is no file")

    # As Python itself sets them for a script.
    sys.argv, sys.path[0] = command, str(Path(script).resolve().parent)
    switch = enable_here_and_in_spawned(flash_attn=options.flash_attn, force=options.force)
    if os.environ.get("RANK", "0") == "0":
        atexit.register(lambda: print(switch.report(), file=sys.stderr))
    # runpy would take the module away at the script's last line, before its threads and exit hooks.
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(module).update(__file__=str(Path(script).absolute()), __builtins__=builtins)
    exec(compile(Path(script).read_bytes(), vars(module)["__file__"], "exec"), vars(module))


if __name__ == "__main__":
    main()
