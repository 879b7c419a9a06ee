"""Counting votes. Nothing here asks a model, or depends on anything but the ballots."""

from collections.abc import Collection, Sequence
from math import fsum

from msgspec import Struct

from treadle.spec.council import Strategy

_PLACES = 9  # so that 0.1 + 0.2 ties with 0.3


class Ballot(Struct, frozen=True):
    ranking: tuple[str, ...]  # the choice, then the alternatives. Empty if it abstains
    confidence: float = 0.5


class Count(Struct, frozen=True):
    leaders: tuple[str, ...]  # several if they tie, in the order of the rule for ties
    backers: dict[str, list[Ballot]]  # by choice, in the end
    dropped: tuple[str, ...]  # by a runoff, in that order
    is_enough: bool  # for the strategy


def votes_needed(strategy: Strategy, voters: int) -> int:
    if strategy == "supermajority":
        return -(-2 * voters // 3)
    return voters if strategy == "unanimous" else voters // 2 + 1


def weight(ballots: Sequence[Ballot]) -> float:
    return round(fsum(ballot.confidence for ballot in ballots), _PLACES)


def count(ballots: Sequence[Ballot], strategy: Strategy) -> Count:
    """One who abstains is among the voters, and has no weight.

    Of choices that are level, that with more confidence behind it is ahead, and then that which
    was voted for first.
    """
    standing = list(dict.fromkeys(ballot.ranking[0] for ballot in ballots if ballot.ranking))
    if not standing:
        return Count((), {}, (), False)
    needed, dropped = votes_needed(strategy, len(ballots)), list[str]()
    score = weight if strategy == "weighted" else len
    while True:
        backers = _backers(ballots, standing)
        ranked = sorted(standing, key=lambda c: (-score(backers[c]), -weight(backers[c])))
        best = score(backers[ranked[0]])
        leaders = tuple(choice for choice in ranked if score(backers[choice]) == best)
        if strategy != "ranked_choice" or best >= needed or not _may_shift(ballots, standing):
            break
        dropped.append(ranked[-1])
        standing.remove(ranked[-1])
    if strategy == "weighted":
        is_enough = best * 2 > weight([ballot for ballot in ballots if ballot.ranking])
    else:
        is_enough = best >= needed
    return Count(leaders, {choice: backers[choice] for choice in ranked}, tuple(dropped), is_enough)


def _backers(ballots: Sequence[Ballot], standing: Collection[str]) -> dict[str, list[Ballot]]:
    backers: dict[str, list[Ballot]] = {choice: [] for choice in standing}
    for ballot in ballots:
        if choices := [choice for choice in ballot.ranking if choice in backers]:
            backers[choices[0]].append(ballot)
    return backers


def _may_shift(ballots: Sequence[Ballot], standing: Collection[str]) -> bool:
    """Whether a runoff goes on: more than two stand, and some ballot names two of them."""
    left = set(standing)
    return len(left) > 2 and any(len(left.intersection(each.ranking)) > 1 for each in ballots)
