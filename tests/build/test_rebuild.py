"""What import says when the extension does not suit PyTorch, and the command that it gives."""

import importlib.util
import json
import shlex
import sys

import pytest
import torch

from warpmax._ops import extension, rebuild


def test_an_extension_that_does_not_load_gets_the_command_too(monkeypatch):
    real = importlib.import_module

    def import_module(name):
        if name == "warpmax._C":
            raise ImportError("undefined symbol: _ZN3c10")
        return real(name)

    monkeypatch.setattr(importlib, "import_module", import_module)
    with pytest.raises(ImportError, match=r"(?s)undefined symbol.*pip install") as error:
        extension._load()
    assert f"this build of PyTorch {torch.__version__}" in str(error.value)


@pytest.mark.parametrize(
    ("origin", "source"),
    [
        ({"url": "file://{}/my%20checkout"}, "{}/my checkout"),
        ({"url": "file://{}/removed"}, "."),
        ({"url": "file://{}/warpmax.whl"}, "."),
        ({"url": "https://example.org/warpmax.tar.gz"}, "https://example.org/warpmax.tar.gz"),
        ({"url": "file:///r", "vcs_info": {"vcs": "git", "commit_id": "a1"}}, "git+file:///r@a1"),
        (None, "."),
    ],
)
def test_the_command_names_where_it_was_installed_from(tmp_path, monkeypatch, origin, source):
    (tmp_path / "my checkout").mkdir()
    (tmp_path / "warpmax.whl").touch()
    record = tmp_path / "warpmax-0.1.0.dist-info" / "direct_url.json"
    record.parent.mkdir()
    if origin:
        record.write_text(json.dumps({**origin, "url": origin["url"].format(tmp_path)}))
    monkeypatch.setattr(rebuild, "_SITE", tmp_path)

    sentence, command = rebuild.rebuild_advice().splitlines()
    words = shlex.split(command)
    assert {sys.executable, "--no-deps", "--no-cache-dir"} < set(words)
    assert words[-1] == source.format(tmp_path)
    assert ("in its checkout" in sentence) == (source == ".")


def test_a_checkout_is_rebuilt_in_place(tmp_path, monkeypatch):
    (tmp_path / "build_backend").mkdir()
    monkeypatch.setattr(rebuild, "_SITE", tmp_path / "python")
    assert shlex.split(rebuild.rebuild_advice())[-2:] == ["--editable", str(tmp_path)]


@pytest.mark.parametrize(("has_pip", "program"), [(True, sys.executable), (False, "uv")])
def test_uv_is_named_where_there_is_no_pip(monkeypatch, has_pip, program):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: has_pip)
    words = shlex.split(rebuild.rebuild_advice().splitlines()[-1])
    assert words[0] == program
    assert ("--no-build-isolation" in words) == (program == "uv")
