"""What was written against a release, or stored with it, still works. See record.py."""

import json
from pathlib import Path

import pytest
import record
import torch

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/interface.json"))
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)


def recorded(release, part):
    return json.loads((release / "interface.json").read_text())[part]


def test_the_first_release_is_recorded():
    assert RELEASES[0].name == "0.1.0"


@each_release
def test_functions_take_what_they_took(release):
    now = record.signatures()
    for name, before in recorded(release, "signatures").items():
        positional = [parameter for parameter in before if parameter[1] != "KEYWORD_ONLY"]
        assert now[name][: len(positional)] == positional, name
        assert all(parameter in now[name] for parameter in before), name
        assert all(parameter in before or parameter[2] is not None for parameter in now[name]), name


@each_release
def test_schemas_only_gain_arguments_with_defaults(release):
    for before in map(torch._C.parse_schema, recorded(release, "schemas")):
        now = torch._C._get_schema(before.name, "")
        assert now.is_backward_compatible_with(before), before.name
        assert str(now).startswith(str(before).partition(") ->")[0])


@each_release
def test_a_saved_program_gives_its_results_and_gradients(release):
    program = torch.export.load(release / "program.pt2")
    inputs, want = torch.load(release / "program_results.pt")
    ops = {str(node.target) for node in program.graph.nodes}
    assert len({op for op in ops if op.startswith("warpmax.")}) == 5
    torch.testing.assert_close(record.results_and_gradient(program.module(), *inputs), want)


@each_release
@pytest.mark.filterwarnings("ignore:::megatron.*")
def test_pickled_megatron_modules_and_their_state(release):
    pytest.importorskip("megatron.core")
    stored = torch.load(release / "megatron_modules.pt", weights_only=False)
    for (module, state, inputs, want), (new, _) in zip(
        stored, record.megatron_modules(), strict=True
    ):
        assert type(module) is type(new)
        new.load_state_dict(state)
        for each in (module, new):
            torch.testing.assert_close(record.results_and_gradient(each, *inputs), want)
