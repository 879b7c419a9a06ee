"""Comparing an answer's claims with the tool results. In doubt, a claim is unsourced."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from itertools import islice
from typing import NamedTuple

from treadle.core.checks import CheckedClaim, Claim, ClaimStatus
from treadle.core.text import shorten, well_formed
from treadle.knowledge.checks.amounts import Amount, amount_of, compare, is_stated
from treadle.knowledge.checks.evidence import Result
from treadle.knowledge.checks.facts import Fact, facts_in
from treadle.knowledge.checks.names import Words, name_of, words_of

_FACTS, _PAIRS = 100_000, 500_000  # the second counts a fact once for each claim
_CANDIDATES, _WEIGHED = 2_000, 50
_LONGEST_ARGUMENTS, _LONGEST_ANSWER = 4_000, 50_000
# With or without one of these, a name may still mean the same.
_NEUTRAL = words_of("total count value amount overall current result")
# Under one of these, a value is not simply the value.
_QUALIFIERS = words_of("min max mean median previous old expected target limit default forecast")
_OWN_WORK = words_of("calculated calculation computed derived estimate estimated assumed user")


class _Candidate(NamedTuple):
    result: Result
    fact: Fact
    is_exact: bool  # it has the claim's very name, and so may contradict it
    is_alone: bool  # no other value in its result has as good a right to the name

    def __str__(self) -> str:
        key = shorten(well_formed(self.fact.key), 80)
        return shorten(f"{self.result.tool} has {key} = {well_formed(str(self.fact.amount))}", 200)


@dataclass
class _Search:
    claim: Claim
    words: Words
    amount: Amount
    candidates: list[_Candidate] = field(default_factory=list)  # the newest first
    is_cut: bool = False

    def read(self, result: Result, asked: Words, facts: Sequence[Fact]) -> None:
        """`asked` are the words of the call, which may be all that says what a result is about."""
        words = self.words
        named = [each for each in facts if each.name & words and each.name - words <= _NEUTRAL]
        # Of a table's rows, only those that the claim names best: EU revenue is not the US row.
        fits = list(map(self._fit, named))
        best = max(fits, default=None)
        named = [each for each, fit in zip(named, fits, strict=True) if fit == best]
        is_alone = all(each.amount == named[0].amount for each in named)
        for fact in named[: _CANDIDATES + 1]:
            unexplained = words - fact.name - fact.around - asked
            is_exact = not unexplained and fact.name <= words
            if is_exact or (is_alone and unexplained <= _NEUTRAL):
                is_exact &= _QUALIFIERS.isdisjoint(fact.around - words)
                self.candidates.append(_Candidate(result, fact, is_exact, is_alone))
        self.is_cut |= len(self.candidates) > _CANDIDATES
        del self.candidates[_CANDIDATES:]

    def _fit(self, fact: Fact) -> tuple[int, int, bool]:
        words = self.words
        return len(words & (fact.name | fact.around)), len(words & fact.name), fact.name <= words

    def verdict(self, tolerance: float, may_accuse: bool) -> tuple[ClaimStatus, int, str]:
        source = self.claim.source
        cited = set(re.findall(r"msg:\d+|[\w-]+", source))
        found = [
            each
            for each in self.candidates
            if not cited.isdisjoint((each.result.tool, f"msg:{each.result.seq}"))
        ] or self.candidates
        if not found:
            return "unsourced", 0, "no tool result has a value of that name"
        found = [each for each in found if each.is_exact] or found
        for each in found:
            if compare(self.amount, each.fact.amount, tolerance, is_quick=True) == "same":
                return "matched", each.result.seq, str(each)
        accusers = [each for each in found if each.is_exact and each.is_alone]
        for each in (*accusers[:_WEIGHED], *found[:_WEIGHED]):
            if compare(self.amount, each.fact.amount, tolerance) == "unclear":
                return "unsourced", each.result.seq, f"{each}, which may or may not be the same"
        is_own = not _OWN_WORK.isdisjoint(words_of(source)) or self._sums_up(found, tolerance)
        if 0 < len(accusers) <= _WEIGHED and may_accuse and not (is_own or self.is_cut):
            return "contradicted", accusers[0].result.seq, str(accusers[0])
        more = f", among {len(found):,} such values" if len(found) > 1 else ""
        return "unsourced", found[0].result.seq, f"no result shows it, though {found[0]}{more}"

    def _sums_up(self, found: Sequence[_Candidate], tolerance: float) -> bool:
        """The sum or the mean of several results contradicts none of them."""
        total = sum((each.fact.amount.number for each in found), Decimal(0))
        return any(
            compare(self.amount, Amount(number, found[0].fact.amount.units), tolerance) == "same"
            for number in (total, total / len(found))
        )


def check_claims(
    claims: Sequence[Claim], answer: str, results: Sequence[Result], tolerance: float
) -> tuple[tuple[CheckedClaim, ...], bool]:
    """Blocks. Also says whether every result was read."""
    searches, room = list(map(_search_for, claims)), min(_FACTS, _PAIRS // len(claims))
    wanted = frozenset[str]().union(*(search.words for search in searches))
    for result in reversed(results):
        if room and not result.is_error:
            facts = list(islice(facts_in(result.text, result.tool), room))
            room -= len(facts)
            if facts := [fact for fact in facts if fact.name & wanted]:
                asked = words_of(f"{result.tool} {result.arguments[:_LONGEST_ARGUMENTS]}")
                for search in searches:
                    search.read(result, asked, facts)
    checked = []
    for search in searches:
        status, seq, detail = search.verdict(tolerance, may_accuse=room > 0)
        if status == "matched" and not is_stated(search.amount.number, answer[:_LONGEST_ANSWER]):
            detail += ", but the answer's text does not have this number"
        checked.append(
            CheckedClaim(**vars(search.claim), status=status, message=seq, detail=detail)
        )
    return tuple(checked), room > 0 and not any(search.is_cut for search in searches)


def _search_for(claim: Claim) -> _Search:
    name, amount = name_of(claim.name), amount_of(claim.value)
    assert amount is not None  # or final_answer would have refused it
    written = amount.units.split()
    units = " ".join([*written, *(word for word in claim.units.split() if word not in written)])
    return _Search(claim, name.words, amount._replace(units=units or name.units))
