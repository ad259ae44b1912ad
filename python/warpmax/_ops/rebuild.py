"""The command that builds this installation again, from wherever it came."""

import importlib.util
import json
import shlex
import sys
from importlib import metadata
from pathlib import Path
from urllib.parse import unquote, urlparse

_SITE = Path(__file__).parents[2]


def rebuild_advice() -> str:
    """A sentence, and on its own last line the command."""
    source = _source()
    command = shlex.join([*_installer(), *(source or ["."])])
    return f"To build it again, run{'' if source else ' in its checkout'}:\n  {command}"


def _installer() -> list[str]:
    """It leaves PyTorch alone, and skips the cache, which would give back the same wheel."""
    options = ["--force-reinstall", "--no-deps", "--no-cache-dir"]
    if importlib.util.find_spec("pip"):
        return [sys.executable, "-m", "pip", "install", *options]
    return ["uv", "pip", "install", "--python", sys.executable, "--no-build-isolation", *options]


def _source() -> list[str] | None:
    """pip's arguments for it, from the record that PEP 610 specifies. None if it was a wheel."""
    if _SITE.name == "python" and (_SITE.parent / "build_backend").is_dir():
        return ["--editable", str(_SITE.parent)]
    installed = next(iter(metadata.distributions(name="warpmax", path=[str(_SITE)])), None)
    record = installed.read_text("direct_url.json") if installed else None
    if record is None:
        return None
    origin = json.loads(record)
    url = urlparse(origin["url"])
    if vcs := origin.get("vcs_info"):
        return [f"{vcs['vcs']}+{origin['url']}@{vcs['commit_id']}"]
    if url.path.endswith(".whl"):
        return None
    if url.scheme != "file":
        return [origin["url"]]
    path = unquote(url.path)
    return [path] if Path(path).exists() else None
