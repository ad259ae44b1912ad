"""`warpmax.masks`, against the matrices that its ranges stand for."""

import re
from pathlib import Path

import pytest
import torch
from torch.nn.attention.flex_attention import create_mask

import warpmax
from warpmax import _compact_masks, _reference, masks

PAGE = Path(__file__).parents[2] / "docs" / "masks.md"


def shown_by(ranges, keys):
    assert ranges.dtype == torch.int32
    return ~_compact_masks.outside_ranges(ranges, 0, keys)


def test_documents_are_runs_of_equal_ids(device):
    ids = torch.tensor([[4, 4, -1, 4, 4, 4], [0, 0, 0, 0, 0, 0], [5, 4, 3, 2, 1, 1]], device=device)
    numbers = torch.stack([row.unique_consecutive(return_inverse=True)[1] for row in ids])
    want = numbers[:, None, :, None] == numbers[:, None, None, :]
    for given in (ids, ids.T.contiguous().T, ids.to(torch.int8)):
        assert torch.equal(shown_by(masks.documents(given), 6), want)
    assert masks.documents(ids[:, :0]).shape == (3, 1, 0, 1, 2)


def test_everything_sees_the_prefix(device):
    lengths, tokens = torch.tensor([0, 3, 2**40, -2], device=device), torch.arange(5, device=device)
    want = (tokens <= tokens[:, None]) | (tokens < lengths[:, None, None, None])
    assert torch.equal(shown_by(masks.prefix(lengths, 5), 5), want)


@pytest.mark.parametrize(
    ("rule", "runs"),
    [
        (lambda b, h, i, j: j <= i, 1),
        (lambda b, h, i, j: i < 0, 1),
        (lambda b, h, i, j: j >= 0, 1),
        (lambda b, h, i, j: (j < 2 + b) | ((i - j).abs() <= h), 2),
        (lambda b, h, i, j: (j % 5 == i % 5) & (i > 20), 8),
        (lambda b, h, i, j: torch.arange(40, device=j.device).div(9).int()[j] % 2 == b, 3),
    ],
)
def test_from_function_gives_flex_attentions_mask(device, monkeypatch, rule, runs):
    monkeypatch.setattr(_compact_masks, "_MOST_POSITIONS", 2000)
    for planes in ((2, 3), (None, None)):
        ranges = masks.from_function(rule, *planes, 29, 40, device)
        assert ranges.shape[3] == runs
        assert torch.equal(shown_by(ranges, 40), create_mask(rule, *planes, 29, 40, device))


def test_from_function_without_scores():
    assert masks.from_function(lambda b, h, i, j: j <= i, 2, None, 3, 0).shape == (2, 1, 3, 1, 2)


@pytest.mark.parametrize(
    ("function", "arguments", "error", "message"),
    [
        (masks.documents, [[0, 1]], TypeError, "ids got list"),
        (masks.documents, [torch.zeros(1, 2)], TypeError, "ids got torch.float32"),
        (masks.documents, [torch.arange(2)], ValueError, r"ids got shape \[2\]"),
        (masks.prefix, [torch.tensor(2), 4], ValueError, r"lengths got shape \[\]"),
        (masks.prefix, [torch.arange(2), -1], ValueError, "tokens got -1"),
        (masks.from_function, [None, 1, 1, 4, 4], TypeError, "mask_mod got NoneType"),
        (masks.from_function, [lambda b, h, i, j: j, 1, 1, 4, 4], TypeError, "gave torch.int64"),
        (masks.from_function, [lambda b, h, i, j: j % 2 == 0, 1, 1, 4, 17], ValueError, "9 sep"),
    ],
)
def test_bad_arguments_are_refused(function, arguments, error, message):
    with pytest.raises(error, match=message):
        function(*arguments)


@pytest.mark.parametrize(
    ("picture", "code"),
    re.findall(r"(?s)```text\n(.*?)```\n\n```python\n(.*?)```", PAGE.read_text()),
    ids=lambda _: "",
)
def test_the_manuals_pictures_show_what_their_code_does(picture, code):
    want = torch.tensor([[cell == "■" for cell in line.split()] for line in picture.splitlines()])
    side = 64 if "hide_blocks" in code else 1
    q = torch.randn(1, len(want) * side, 1, 4)
    names = {"torch": torch, "warpmax": warpmax, "q": q, "k": q, "v": q}
    exec(code, names)
    hide = ~want.repeat_interleave(side, 0).repeat_interleave(side, 1)
    torch.testing.assert_close(names["out"], _reference.attention(q, q, q, hide=hide)[0])
