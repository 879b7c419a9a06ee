"""The tool `agent_management`, with Loom's arguments."""

from collections.abc import Callable
from typing import Any, Literal

from treadle.core.errors import TreadleError
from treadle.core.tool import Contract, ToolContext, ToolError
from treadle.knowledge.faculty import Faculty
from treadle.knowledge.scene import scene_of
from treadle.runtime.building.kit import NO_TIMEOUT
from treadle.runtime.engine import Engine
from treadle.teams.authoring import reading
from treadle.teams.authoring.bounds import TOOL
from treadle.teams.authoring.changing import Change
from treadle.teams.authoring.drafts import Config, Invalid, as_text, planned
from treadle.teams.authoring.manual import keys_under
from treadle.teams.errands import live_turn
from treadle.tools.function import FunctionTool
from treadle.tools.threads import ToolThreads

Act = Literal[
    "keys",
    "list",
    "read",
    "validate",
    "create_agent",
    "update_agent",
    "create_workflow",
    "update_workflow",
    "delete",
    "templates",
    "presets",
    "apply_preset",
    "apply_template",
    "create_skill",
    "update_skill",
]
_NO_SKILLS = (
    "a skill is a file that many agents share, and this tool writes no file. Put the instructions "
    "in the agent's system_prompt, or give the user the text to save in skills/"
)
_NO_WORKFLOW_TEMPLATES = (
    "there are no templates of workflows. Create each agent, with apply_preset if a template fits, "
    "and then use create_workflow"
)
_INSTEAD = {
    "create_skill": _NO_SKILLS,
    "update_skill": _NO_SKILLS,
    "apply_template": _NO_WORKFLOW_TEMPLATES,
}


class Authoring(Faculty):
    def __init__(self, engine: Callable[[], Engine], threads: ToolThreads) -> None:
        self._engine = engine
        tool = FunctionTool(self.manage, threads, TOOL)
        # Run again after a restart, it goes on waiting, or finds in the journal that it is done.
        tool.contract = Contract(idempotent=True, sequential=True, timeout=NO_TIMEOUT)
        self.tools = [tool]

    async def manage(
        self,
        caller: ToolContext,
        action: Act,
        config: Config | None = None,
        name: str = "",
        type: reading.Kind = "agent",
        preset: str = "",
        system_prompt: str = "",
        active_provider: str = "",
        workflow_name: str = "",
        agent_name_overrides: dict[str, str] | None = None,
    ) -> str | dict[str, Any]:
        """Read, validate, deploy and retire this server's agents and workflows.

        `keys` explains the keys of a file. `list` and `read` show what there is. `validate` tries
        a file and changes nothing. The create_ and update_ actions, `apply_preset` and `delete`
        wait for a person to approve, and then tell you what came of it.

        Args:
            config: The whole file, as YAML text. For apply_preset: the template's parameters.
            name: For read, delete and apply_preset. For keys: a block, such as tools.mcp.
            type: For keys, list and read.
            preset: For apply_preset: the template that the new agent extends.
            system_prompt: For apply_preset, in place of the template's.
            active_provider: For apply_preset: an entry of the server's pool of models.
            workflow_name: Leave it out.
            agent_name_overrides: Leave it out.
        """
        if why := _INSTEAD.get(action):
            raise ToolError(f"not_supported: {why}. Nothing was done.")
        if workflow_name or agent_name_overrides:
            raise ToolError(f"not_supported: {_NO_WORKFLOW_TEMPLATES}. Nothing was done.")
        own = {"system_prompt": system_prompt, "active_provider": active_provider}
        if action == "apply_preset":
            action, config = "create_agent", _extending(preset, name, config, own)
        elif preset or system_prompt or active_provider:
            raise ToolError(
                "invalid_arguments: preset, system_prompt and active_provider are only for "
                "apply_preset. Put everything in config. Nothing was done."
            )
        try:
            return await self._perform(caller, action, config, name, type)
        except TreadleError as error:
            raise ToolError(f"failed: {error.message}") from None

    async def _perform(
        self, caller: ToolContext, action: Act, config: Config | None, name: str, kind: reading.Kind
    ) -> str | dict[str, Any]:
        engine = self._engine()
        match action:
            case "keys":
                return keys_under(kind, name)
            case "list" | "templates" | "presets":
                return await reading.listed(engine, kind if action == "list" else "template")
            case "read":
                return await reading.read(engine, kind, name)
        session, turn = await live_turn(engine, scene_of(caller))
        if action == "validate":
            try:
                draft = await planned(engine, turn, as_text(config))
            except Invalid as invalid:  # which is no failure of the tool, to be held against it
                return {"valid": False, "problems": invalid.problems}
            return {"valid": True, "grants": draft.widenings, "warnings": draft.warnings}
        change = Change(engine, session, turn, caller)
        if action != "delete":
            return await change.deploy(action, as_text(config), name)
        if kind not in ("agent", "workflow"):
            raise ToolError(f"not_supported: only a person can delete a {kind}. Nothing was done.")
        return await change.retire(name)


def _extending(preset: str, name: str, parameters: Config | None, own: dict[str, str]) -> Config:
    if not (preset and name) or isinstance(parameters, str):
        raise ToolError(
            "invalid_arguments: give the template in preset, the new agent's name in name, and "
            "any parameters as an object in config. The action presets lists the templates."
        )
    spec = {key: value for key, value in own.items() if value}
    file = {"kind": "Agent", "metadata": {"name": name}, "extends": preset}
    rest = {"parameters": parameters, "spec": spec}
    return {"apiVersion": "loom/v1", **file, **{key: each for key, each in rest.items() if each}}
