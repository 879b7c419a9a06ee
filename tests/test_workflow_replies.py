"""Reading verdicts, JSON, labels and votes as models really write them."""

import pytest

from treadle.teams.council.votes import Choices
from treadle.teams.flows.checking import _as_json, _verdict_in
from treadle.teams.flows.conditional import label_in


@pytest.mark.parametrize(
    ("said", "passes"),
    [
        ('{"valid": false, "reason": null}', False),
        ('{"valid": "false"}', False),
        ('{"valid": false, "reason": "it says "rm" here"}', False),
        ('{"valid": maybe}', False),
        ("**Valid:** No. It is unsafe.", False),
        ("Valid? Yes.", True),
        ("VALID: it has all three parts.", True),
        ('As in [1]: {"valid": true, "reason": null}', True),
    ],
)
def test_only_a_clear_yes_passes(said, passes):
    assert _verdict_in(said).valid == passes


@pytest.mark.parametrize(
    ("said", "expected"),
    [
        ('As in [1], here: {"n": 1}', '{"n": 1}'),
        ('{"n": 5, "detail": {"x": 1}, "rest": "cut of', None),
        ('{"detail": {"x": 1}, ', None),
        ('{"n": NaN}', None),
    ],
)
def test_only_whole_json_meets_a_schema(said, expected):
    text, flaw = _as_json('{"type": "object"}', said)
    assert (None if flaw else text) == expected


@pytest.mark.parametrize(
    ("said", "label"),
    [("This is not urgent.", None), ("It isn't very urgent, but routine.", "routine")],
)
def test_a_denied_label_is_not_chosen(said, label):
    assert label_in(said, ["urgent", "routine"]) == label


@pytest.mark.parametrize(
    "said", ["VOTE: B", "VOTE: rust", "VOTE: B) Rust", "VOTE: B\nVote - Go would be a mistake"]
)
def test_options_on_one_line_are_known_by_mark_and_name(said):
    choices = Choices("Which language? A) Go, B) Rust or C) Zig?")
    assert choices.vote_in(said).ballot.ranking == ("Rust",)
