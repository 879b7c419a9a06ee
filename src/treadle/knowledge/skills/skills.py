"""An agent's skills at work: activated by a message, or by the model."""

from collections.abc import Collection, Mapping
from functools import lru_cache
from typing import Annotated, Literal

from pydantic import Field

from treadle.context import tokens
from treadle.core.entries import Briefed
from treadle.core.errors import TreadleError
from treadle.core.logs import log
from treadle.core.tasks import in_daemon_thread
from treadle.core.tool import Output, ToolContext, ToolError
from treadle.knowledge.faculty import Faculty, Site
from treadle.knowledge.scene import Scene, scene_of
from treadle.knowledge.skills import wording
from treadle.knowledge.skills.binding import Bound
from treadle.knowledge.skills.roster import Roster
from treadle.knowledge.skills.triggers import Triggers
from treadle.knowledge.tasks.board import TaskBoard
from treadle.spec.problems import did_you_mean
from treadle.spec.skills import MANAGE_SKILLS, SkillsSpec
from treadle.tools.function import FunctionTool, tool

_USUAL_PERCENT, _ROOMY_PERCENT, _ROOMY_TOKENS = 5, 20, 4_000
_MOST_PERCENT = 50
_MENU_PERCENT = 10
_WEEK_SECONDS = 7 * 86_400  # a person may be asked
_WINDOWS_KEPT = 4
_LEFT_OUT = 'The skill "{}" is not active, as {}. Tell the user.'


class Skills(Faculty):
    runs_in_trials = True

    def __init__(
        self,
        site: Site,
        keys: SkillsSpec,
        bound: Mapping[str, Bound],
        triggers: Triggers,
        patterns: Collection[str],
        window: int,
    ) -> None:
        self.keys, self.bound, self._triggers = keys, bound, triggers
        self._search, self._patterns = site.search, patterns
        self.rom = wording.menu(list(bound.values()), window * _MENU_PERCENT // 100)
        self.tools = [FunctionTool(self.manage_skills, site.host.threads)]
        self.texts = lru_cache(_WINDOWS_KEPT)(self._texts)

    def budget(self, window: int) -> int:
        if percent := self.keys.context_budget_percent:
            return window * min(percent, _MOST_PERCENT) // 100
        roomy = min(window * _ROOMY_PERCENT // 100, _ROOMY_TOKENS)
        return max(window * _USUAL_PERCENT // 100, roomy)

    async def owed_tokens(self, active: Collection[str], window: int) -> int:
        """Of those that are bound `always`, and not yet active."""
        owed = [name for name, each in self.bound.items() if each.is_always and name not in active]
        if not owed:
            return 0
        texts = await in_daemon_thread(lambda: self.texts(self.budget(window)))
        return min(sum(texts[name][1] for name in owed), self.budget(window))

    def problems(self) -> list[str]:
        return self._search.problems() if self._triggers.automatic else []

    async def brief(self, scene: Scene, room: int) -> Briefed | None:
        roster, remarks = await self._roster(scene, room), []
        changed = roster.take_up(scene.conversation.skills)
        is_new = not scene.conversation.has_replies
        for name, each in self.bound.items():
            if each.skill.is_risky:
                is_due = each.mode != "lazy" and (is_new or name in changed)
            else:
                is_due = each.is_always or (each.mode == "eager" and is_new)
            why = is_due and await self._activate(scene, roster, name, f"skill-{name}")
            if why and each.is_always and not each.skill.is_risky:
                log.warning("a skill is left out", agent=scene.spec.name, skill=name, why=why)
                remarks.append(_LEFT_OUT.format(name, why))
        commanded = self._triggers.commanded(scene.question.text)
        if commanded and (
            why := await self._activate(scene, roster, commanded, f"skill-{commanded}")
        ):
            remarks.append(_LEFT_OUT.format(commanded, why))
        for name in changed:
            if not self.bound[name].skill.is_risky:
                roster.add(name, is_asked_for=False)
        for name in [] if commanded else await self._triggers.suggested(scene, roster.active):
            roster.add(name, is_asked_for=False)
        return roster.briefed(remarks + await self._follow_on_board(scene, roster))

    @tool(idempotent=True, sequential=True, timeout=_WEEK_SECONDS)
    async def manage_skills(
        self,
        caller: ToolContext,
        action: Literal["load", "unload", "list", "read"],
        name: Annotated[str, Field(max_length=200)] = "",
        file: Annotated[str, Field(max_length=500)] = "",
    ) -> Output:
        """Load a skill by name, unload it, list the skills, or read an active skill's file."""
        scene = scene_of(caller)
        active = scene.conversation.skills
        if action == "list":
            return Output("\n".join(_listed(each, active) for each in self.bound.values()))
        if (name := name.strip().lstrip("/").lower()) not in self.bound:
            hint = did_you_mean(name, self.bound) or ' The action "list" shows them.'
            raise ToolError(f'not_found: there is no skill "{name}".{hint}')
        if action != "load" and name not in active:
            raise ToolError(f'not_active: the skill "{name}" is not loaded.')
        if action == "read":
            return Output(_read(self.bound[name], file))
        roster = await self._roster(scene, await scene.room())
        roster.take_up(active)
        if action == "unload":
            if self.bound[name].is_always:
                raise ToolError(f'always_active: the skill "{name}" cannot be unloaded.')
            roster.drop(name)
        elif why := await self._activate(scene, roster, name, caller.call_id):
            raise ToolError(f'not_loaded: the skill "{name}" is not active, as {why}.')
        briefed = roster.briefed(await self._follow_on_board(scene, roster))
        done = "Unloaded." if action == "unload" else "Loaded. Its instructions follow."
        return Output(done if briefed else "It is active already.", briefed=briefed)

    async def _activate(self, scene: Scene, roster: Roster, name: str, call_id: str) -> str:
        """Returns why not, if not."""
        if name in roster.active:
            return ""
        if why := roster.why_not(name, is_asked_for=True):
            return why
        skill = self.bound[name].skill
        if skill.is_risky:
            about = skill.spec.metadata
            asked = {"action": "load", "name": name, "version": about.version}
            question = f"Load the skill {name}, whose risk is {about.risk_level}?"
            if not await scene.approve(call_id, MANAGE_SKILLS, asked, question):
                return "it needs a person's approval and got none"
        roster.add(name, is_asked_for=True)
        return ""

    async def _roster(self, scene: Scene, room: int) -> Roster:
        budget = self.budget(min(model.window for model in scene.roles["agent"]))
        texts = await in_daemon_thread(lambda: self.texts(budget))
        return Roster(self.bound, texts.__getitem__, self.keys.max_concurrent_skills, budget, room)

    def _texts(self, budget: int) -> dict[str, tuple[str, int]]:
        """Blocks."""
        bound, patterns = self.bound, self._patterns
        texts = {name: wording.shown(bound[name], budget, bound, patterns) for name in bound}
        return {name: (text, tokens.count(text)) for name, text in texts.items()}

    async def _follow_on_board(self, scene: Scene, roster: Roster) -> list[str]:
        board, remarks = TaskBoard.among(scene.faculties), []
        if board is None or self.keys.tasks_enabled is False or scene.is_trial:
            return []
        for name in (each for each in (*roster.gone, *roster.added) if each in self.bound):
            spec = self.bound[name].skill.spec
            if not (spec.emit_tasks and (template := spec.task_template)):
                continue
            try:
                if name in roster.added:
                    board_id = self.keys.skill_task_board_id
                    remarks.append(await board.add_template(scene, name, template, board_id))
                elif template.ephemeral_on_deactivate:
                    await board.cancel_template(scene, name)
            except TreadleError as error:
                remarks.append(f'The tasks of "{name}" were not changed: {error.message}')
        return list(filter(None, remarks))


def _listed(bound: Bound, active: Collection[str]) -> str:
    state = "active" if bound.name in active else "needs approval" * bound.skill.is_risky
    return wording.line_of(bound, 300) + (state and f" ({state})")


def _read(bound: Bound, file: str) -> str:
    if (file := file.strip().removeprefix("./")).lower() in ("", "skill.md"):
        return wording.body_of(bound.skill.spec)
    if file not in bound.references:
        known = ", ".join(bound.references) or "none"
        raise ToolError(f'not_found: the skill has no file "{file}". Its files are: {known}.')
    return bound.references[file]
