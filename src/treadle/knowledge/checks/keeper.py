"""The checks that an agent's file asks for, in the order in which they run."""

from collections.abc import AsyncIterator
from dataclasses import replace

from treadle.core.checks import FINAL_ANSWER, PRESENT_PLAN, Checks, Claim, Judgement
from treadle.core.entries import Notice, Reply
from treadle.core.tasks import in_daemon_thread
from treadle.core.text import shorten
from treadle.knowledge.checks.claims import check_claims
from treadle.knowledge.checks.evidence import Evidence, Result, gather
from treadle.knowledge.checks.ids import MOST_IDS, cited_ids, unknown_ids
from treadle.knowledge.checks.judge import judge
from treadle.knowledge.checks.plans import plan_report
from treadle.knowledge.checks.tools import final_answer, final_answer_in, present_plan
from treadle.knowledge.faculty import Blueprint, Faculty, Keeper
from treadle.knowledge.scene import Scene
from treadle.spec.checks import AnswerChecksSpec
from treadle.tools.function import FunctionTool
from treadle.tools.host import Host
from treadle.tools.policy import is_named

_FOR_CLAIMS = "When your answer states numbers that came from tools, give it with final_answer."
_FOR_PLANS = "Before work that takes several tool calls, show your plan with present_plan."
_PARTIAL = "The session's tool results are too many to read, so only the newest were checked."
_UNHEARD = Judgement("abstain", "The turn was stopped before the judge had answered.")


class CheckKeeper(Keeper):
    def faculty(self, blueprint: Blueprint) -> Faculty | None:
        definition = blueprint.definition
        keys, hidden = definition.spec.answer_checks, definition.spec.tools.hide
        for key, tool in (("claims", FINAL_ANSWER), ("plan", PRESENT_PLAN)):
            if getattr(keys, key) and is_named([tool], hidden):
                message = f'"{key}" needs the tool {tool}, which tools.hide hides. Remove one.'
                blueprint.report.error(definition.place("answer_checks", key), message)
        is_on = keys.claims or keys.ids or keys.plan or keys.judge
        return Checker(keys, self.site.host) if is_on else None


class Checker(Faculty):
    reviews_answers = True

    def __init__(self, keys: AnswerChecksSpec, host: Host) -> None:
        self._keys, self._host = keys, host
        offers = ((keys.plan, present_plan, _FOR_PLANS), (keys.claims, final_answer, _FOR_CLAIMS))
        self.tools = [FunctionTool(tool, host.threads) for is_on, tool, _ in offers if is_on]
        self.rom = " ".join(advice for is_on, _, advice in offers if is_on)

    def answer_in(self, reply: Reply) -> tuple[str, tuple[Claim, ...]] | None:
        return final_answer_in(reply) if self._keys.claims else None

    async def review(self, scene: Scene) -> AsyncIterator[Checks | Notice]:
        keys, progress = self._keys, scene.progress
        assert progress.answered is not None
        answer, claims = progress.answer, progress.answered.claims
        plan = plan_report(progress.tools) if keys.plan else None
        cited, gaps = await self._cited(answer)
        evidence = await gather(scene) if claims or cited or keys.judge else Evidence()
        known = [Result(0, "", scene.spec.system_prompt), *evidence.items]
        unknown = await in_daemon_thread(lambda: unknown_ids(cited, known)) if cited else ()
        may_retry = not (progress.noticed("unknown_ids") or progress.wrapping_up)
        if unknown and may_retry and not evidence.is_partial:
            yield _correction(unknown)
            return
        checks = Checks(unknown_ids=unknown, plan=plan)
        is_whole = not (evidence.is_partial and (claims or cited))
        if claims:
            checked, has_read_all = await in_daemon_thread(
                lambda: check_claims(claims, answer, evidence.results, keys.tolerance)
            )
            checks, is_whole = replace(checks, claims=checked), is_whole and has_read_all
        has_run = {"claims": claims, "ids": keys.ids, "plan": plan, "judge": keys.judge}
        checks = replace(
            checks,
            ran=tuple(name for name, has in has_run.items() if has),
            gaps=gaps if is_whole else (*gaps, _PARTIAL),
            judge=_UNHEARD if keys.judge else None,
        )
        yield checks
        if keys.judge:
            assert self._host.artifacts is not None
            yield replace(checks, judge=await judge(scene, evidence, self._host.artifacts))

    async def _cited(self, answer: str) -> tuple[list[str], tuple[str, ...]]:
        """The ids to look for, and why they are not all."""
        if not self._keys.ids:
            return [], ()
        try:
            cited = await in_daemon_thread(lambda: cited_ids(answer, self._keys.id_patterns))
        except TimeoutError:
            return [], ("No id was checked, as one of checks.id_patterns is too slow.",)
        rest = (f"Only the first {MOST_IDS} ids were checked.",) if len(cited) > MOST_IDS else ()
        return cited[:MOST_IDS], rest


def _correction(unknown: tuple[str, ...]) -> Notice:
    return Notice(
        "unknown_ids",
        f"Your answer cites ids that no tool returned: {shorten(', '.join(unknown), 600)}. "
        "Look them up or leave them out, and give your whole answer again.",
    )
