"""The keys that say which tools an agent has, and on what terms."""

from typing import Annotated, Literal

from pydantic import Field

from treadle.spec.fields import ANY_CASE, Count, FreeForm, Spec
from treadle.spec.mcp import McpToolsSpec
from treadle.spec.network import WebSearchSpec
from treadle.spec.policy import HookSpec, PermissionsSpec
from treadle.spec.workspace import FolderSpec, ShellSpec


class ContractSpec(Spec):
    read_only: bool = Field(False, description="It changes nothing, so it may run again.")
    idempotent: bool = Field(False, description="Running it twice is the same as once.")
    requires_approval: bool = Field(False, description="A person approves each call.")
    sequential: bool = Field(False, description="It runs alone, in the model's order.")
    lazy: bool = Field(False, description="The model finds it through `tool_search`.")
    hidden: bool = Field(False, description="The model cannot call it: it only compensates.")
    retries: int | None = Field(
        None, ge=0, le=10, description="Further tries after an unexpected error."
    )
    timeout: float | None = Field(None, gt=0, le=604_800, description="Seconds for each try.")
    cost: float = Field(0, ge=0, description="Dollars that each try costs.")
    max_cost: float | None = Field(None, ge=0, description="Dollars it may cost in one turn.")
    output_schema: FreeForm | None = Field(None, description="A JSON Schema for its result.")
    compensate: str | None = Field(None, description="The tool that undoes it if the turn fails.")
    on_unknown: Annotated[Literal["report", "ask"], ANY_CASE] = Field(
        "report", description="If its outcome is unknown, tell the model, or `ask` an operator."
    )


class CustomToolSpec(Spec):
    name: str = Field("", description="What the model calls it. Default: the function's name.")
    implementation: str = Field(
        "", description="`tools/shop.py:refund`: a function under `@treadle.tool`."
    )

    @property
    def called(self) -> str:
        return self.name or self.implementation.rpartition(":")[2]


class _SharedKeys(Spec):
    minimal: bool = Field(False, description="Imply no `tool_search`, and so defer no tool.")
    none: bool = Field(False, description="Imply no tool at all, not even `recall`.")
    permissions: PermissionsSpec = PermissionsSpec()
    hooks: tuple[HookSpec, ...] = Field((), description="Rules on tools and their arguments.")


class ToolsSpec(_SharedKeys):
    builtin: tuple[str, ...] = Field((), description="Built-in tools. `tools: [a, b]` is the same.")
    custom: tuple[CustomToolSpec, ...] = Field((), description="Python functions.")
    mcp: tuple[McpToolsSpec, ...] = Field((), description="Tools of the server's MCP servers.")
    folders: tuple[FolderSpec, ...] = Field((), description="What the file tools may reach.")
    contracts: dict[str, ContractSpec] = Field({}, description="By a tool's name, or a `glob*`.")
    hide: tuple[str, ...] = Field((), description="Tools to leave out, by name or `glob*`.")
    require_first: str = Field(
        "", description="A tool, or `any`, that each turn must call before it answers."
    )


class ExecutorSpec(Spec):
    timeout_seconds: Count = Field(120, description="For a tool whose contract has no `timeout`.")
    max_retries: int = Field(
        0, ge=0, le=10, description="For read-only and idempotent tools that set no `retries`."
    )
    retry_delay_ms: Count = Field(200, description="The first wait. It doubles each time.")
    concurrent_limit: Count | None = Field(None, description="Calls of one reply that run at once.")
    breaker_failures: Count = Field(5, description="Faults in a row that open a tool's breaker.")
    breaker_seconds: float = Field(30, gt=0, description="How long a breaker stays open.")


class ServerToolsSpec(_SharedKeys):
    defer_after: Count = Field(40, description="An agent with more tools gets `tool_search`.")
    executor: ExecutorSpec = ExecutorSpec()
    web_search: WebSearchSpec = WebSearchSpec()
    shell_execute: ShellSpec = ShellSpec()
