"""Reading and counting votes, and bounding a transcript."""

import random
from collections import Counter
from fractions import Fraction
from typing import get_args

import pytest

from treadle.spec.council import MemberSpec, Strategy
from treadle.teams.council.counting import Ballot, count, votes_needed
from treadle.teams.council.lines import confidence_in, key_of, likeness, sections
from treadle.teams.council.transcript import Statement, Transcript
from treadle.teams.council.votes import Choices


def elections(number=300):
    for seed in range(number):
        chance = random.Random(seed)
        choices = "abcde"[: chance.randint(1, 5)]
        yield [
            Ballot(
                tuple(chance.sample(choices, chance.randint(0, len(choices)))),
                chance.randint(0, 10) / 10,
            )
            for _ in range(chance.randint(1, 12))
        ]


@pytest.mark.parametrize(
    ("strategy", "is_enough"),
    [
        ("majority", lambda share: share > Fraction(1, 2)),
        ("supermajority", lambda share: share >= Fraction(2, 3)),
        ("unanimous", lambda share: share == 1),
    ],
)
def test_the_commonest_choice_leads_and_wins_only_with_its_share(strategy, is_enough):
    for ballots in elections():
        firsts = Counter(each.ranking[0] for each in ballots if each.ranking)
        most, counted = max(firsts.values(), default=0), count(ballots, strategy)
        assert set(counted.leaders) == {choice for choice in firsts if firsts[choice] == most}
        assert counted.is_enough == is_enough(Fraction(most, len(ballots)))


def test_weights_add_up_exactly():
    for ballots in elections():
        tenths = Counter()
        for each in ballots:
            tenths.update({each.ranking[0]: round(each.confidence * 10)} if each.ranking else {})
        most, counted = max(tenths.values(), default=0), count(ballots, "weighted")
        assert set(counted.leaders) == {choice for choice in tenths if tenths[choice] == most}
        assert counted.is_enough == (most * 2 > tenths.total())


@pytest.mark.parametrize("strategy", get_args(Strategy))
def test_a_winner_stands_alone_and_owes_nothing_to_the_order_of_the_voters(strategy):
    for ballots in elections():
        counted, backwards = count(ballots, strategy), count(ballots[::-1], strategy)
        assert len(counted.leaders) == 1 or not counted.is_enough
        if not counted.dropped:  # where the rule for ties may have had a say
            assert set(counted.leaders) == set(backwards.leaders)
            assert counted.is_enough == backwards.is_enough


def test_a_runoff_drops_the_weakest_and_gives_each_ballot_to_its_best_choice_left():
    def tally(ballots, standing):
        firsts = (next((c for c in each.ranking if c in standing), None) for each in ballots)
        return Counter(filter(None, firsts))

    runoffs = 0
    for ballots in elections(1000):
        counted = count(ballots, "ranked_choice")
        standing = {each.ranking[0] for each in ballots if each.ranking}
        for dropped in counted.dropped:
            votes = tally(ballots, standing)
            assert votes[dropped] == min(votes.values()) and max(votes.values()) * 2 <= len(ballots)
            standing.remove(dropped)
        votes, runoffs = tally(ballots, standing), runoffs + bool(counted.dropped)
        assert {choice: len(own) for choice, own in counted.backers.items()} == votes
        assert counted.is_enough == (max(votes.values(), default=0) * 2 > len(ballots))
    assert runoffs > 100


def test_a_supermajority_rounds_up_and_a_tie_goes_by_confidence_then_order():
    assert [votes_needed("supermajority", n) for n in range(1, 8)] == [1, 2, 2, 3, 4, 4, 5]
    ballots = [Ballot(("a",), 0.2), Ballot(("b",), 0.9), Ballot(("c",), 0.9)]
    assert count(ballots, "majority").leaders == ("b", "c", "a")


@pytest.mark.parametrize(
    "reply",
    [
        "VOTE: Rust\nCONFIDENCE: 0.8\nREASONING: Fast",
        "**VOTE:** Rust\r\n**CONFIDENCE:** 80%\r\n**REASONING:** Fast",
        "Well.\n\n- **Vote**: `rust`.\n- **Confidence**: 8/10\n- **Reasoning**: Fast",
        "## Vote\n\n**Rust**\n\n## Confidence\n80\n\n## Reasoning\nFast",
        "1. vote: B\n2. confidence (0-1): .8\n3. reasoning: Fast",
        "VOTE: Rust (not Go)\nCONFIDENCE: 0.8\nREASONING: Fast",
        "VOTE: Option B | CONFIDENCE: 0,8 | REASONING: Fast",
        "**My final vote: B) Rust**\nConfidence level: 80 percent\nReasoning - Fast",
        "VOTE: Go\nOn second thoughts:\nVOTE: [Rust]\nCONFIDENCE: 0.8\nREASONING: Fast",
        "VOTE: Rust\nCONFIDENCE: 0.8 (high)\nREASONING: Fast\n> VOTE: Go",
        "> VOTE: Rust\n> CONFIDENCE: 0.8\n> REASONING: Fast",
        '{"vote": "Rust", "confidence": 0.8, "reasoning": "Fast"}',
    ],
)
def test_a_vote_is_read_as_models_write_it(reply):
    vote = Choices("Which?\nA) Go\nB) Rust").vote_in(reply)
    assert vote.ballot == Ballot(("Rust",), 0.8) and "Fast" in vote.reasoning


@pytest.mark.parametrize("reply", ["", "I would vote for Rust.", "VOTE:", "VOTE: Abstain."])
def test_what_is_no_vote_abstains(reply):
    assert Choices("").vote_in(reply).ballot.ranking == ()


@pytest.mark.parametrize("listed", ["go, Zig, rust", "\n1. Go\n2. Zig", "Go > Zig", "Go;Zig;none"])
def test_alternatives_keep_their_order(listed):
    vote = Choices("A) Go").vote_in(f"VOTE: Rust\nALTERNATIVES: {listed}")
    assert vote.ballot.ranking == ("Rust", "Go", "Zig")


def test_only_what_means_nothing_is_ignored_in_a_choice():
    assert len(set(map(key_of, ["Node.js", "nodejs", "**NODE JS**!", "Node.js ✅"]))) == 1
    different = ["C", "C#", "C++", "1.5", "15", "-15", "1/5", "<15", "是", "否", "👍", "👎"]
    assert len(set(map(key_of, different))) == len(different)


def test_confidence_stays_within_bounds():
    said = ["85", "0.85", "1", "250", "-3", "high", "unsure", "9" * 400]
    assert [confidence_in(each, 0.75, 100) for each in said] == [
        *(0.85, 0.85, 0.01, 1, 0, 0.9, 0.75, 1)
    ]


def test_a_negation_makes_a_position_another():
    long = "we should {}ship the new billing service to all customers on the first of May"
    assert likeness(long.format(""), long.format("not ")) == 0
    assert 0.9 < likeness(long.format(""), long.format("now ")) < 1


def test_responses_are_read_by_name():
    found = sections("**Response to ann:** No.\nRESPONSE TO team:bob: Yes: so.\nPOSITION: x")
    assert found == {"response to ann": "No.", "response to team:bob": "Yes: so.", "position": "x"}


def test_a_transcript_is_bounded_and_keeps_everyones_latest_position():
    for seed in range(10):
        chance = random.Random(seed)
        names = [f"m{number}" for number in range(chance.randint(2, 6))]
        rounds, limit = chance.randint(1, 40), chance.choice([2_000, 24_000])
        said = [
            Statement(r, name, "word\n" * chance.randint(0, 900) + f"POSITION: {name}-{r}")
            for r in range(1, rounds + 1)
            for name in names
        ]
        members = [MemberSpec(agent_id=name) for name in names]
        shown = Transcript(members, limit).shown(said)
        assert len(shown) <= limit and all(f"{name}-{rounds}" in shown for name in names)
