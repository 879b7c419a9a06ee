"""The keys of MCP servers, and of an agent's use of them."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from treadle.spec.fields import ANY_CASE, NoEffect, Spec, ZeroIsUnset

Seconds = Annotated[float, Field(gt=0, le=86400), ZeroIsUnset()]
Transport = Literal["stdio", "streamable-http", "http", "sse"]
_WHEN_OFFERED = NoEffect("Treadle uses it whenever the MCP server offers it")


class McpToolsSpec(Spec):
    server: Annotated[str, ANY_CASE] = Field(description="A name under `mcp.servers`.")
    tools: tuple[str, ...] = Field((), description="Names or `glob*`s to take. Default: all.")
    exclude: tuple[str, ...] = Field((), description="Names or `glob*`s to leave out.")
    lazy: bool = Field(False, description="The model finds them through `tool_search`.")
    required: bool = Field(False, description="Turns fail while the server is not connected.")


class McpServerSpec(Spec):
    transport: Annotated[Transport | None, ANY_CASE] = Field(
        None,
        description="`stdio`, `streamable-http`, `http` or `sse`. "
        "Default: `stdio` with a `command`, else `http`.",
    )
    command: str = Field("", description="The program to start, without its arguments.")
    args: tuple[str, ...] = Field((), repr=False, description="The program's arguments.")
    env: dict[str, str] = Field({}, repr=False, description="Variables for the program.")
    working_dir: str = Field("", description="Where the program runs. Default: `--dir`.")
    url: str = Field("", repr=False, description="The endpoint of an HTTP server.")
    headers: dict[str, str] = Field({}, repr=False, description="Sent with each HTTP request.")
    enabled: bool = Field(True, description="`false` keeps the settings but does not connect.")
    include: tuple[str, ...] = Field((), description="Tools or `glob*`s to offer. Default: all.")
    exclude: tuple[str, ...] = Field((), description="Tools or `glob*`s that no agent gets.")
    lazy: bool = Field(False, description="Models find its tools through `tool_search`.")
    required: bool = Field(False, description="Its agents' turns fail while it is not connected.")
    timeout_seconds: Seconds | None = Field(
        None, description="The most that a call may take. Default: the executor's timeout."
    )
    connection_timeout_seconds: Seconds = Field(30, description="To start and to list its tools.")
    enable_sessions: Annotated[bool, _WHEN_OFFERED] = True
    enable_resumption: Annotated[bool, _WHEN_OFFERED] = True

    @property
    def chosen_transport(self) -> Transport:
        return self.transport or ("http" if self.url and not self.command else "stdio")

    @property
    def idle_keys(self) -> list[str]:
        """Those that are set, but belong to another transport."""
        is_child = self.chosen_transport == "stdio"
        others = ("url", "headers") if is_child else ("command", "args", "env", "working_dir")
        return [key for key in others if getattr(self, key)]

    @model_validator(mode="after")
    def _says_how_to_connect(self) -> Self:
        if not self.enabled:
            return self
        if self.chosen_transport == "stdio":
            if not self.command:
                raise ValueError('needs a "command" to start, or a "url" and an HTTP transport')
        elif not self.url.lower().startswith(("http://", "https://", "${")):
            raise ValueError('needs a "url" that starts with http:// or https://')
        return self


class McpSpec(Spec):
    servers: dict[str, McpServerSpec] = Field({}, description="MCP servers, by name.")
    allow_rpc_changes: bool = Field(
        False, description="Let clients add, change, remove and try servers, and so run programs."
    )
