"""The bounds on everything that a file or a client can make large."""

from pydantic import Field, PositiveInt

from treadle.spec.fields import Spec

MIB = 1024 * 1024


class Limits(Spec):
    file_bytes: PositiveInt = Field(2 * MIB, description="The size of a YAML, prompt or tool file.")
    yaml_nesting: int = Field(64, ge=8, le=200, description="The depth of a YAML document.")
    yaml_nodes: PositiveInt = Field(200_000, description="A file's nodes, with aliases expanded.")
    request_bytes: int = Field(16 * MIB, ge=1024, le=1024 * MIB, description="One request.")
    http_header_bytes: int = Field(
        64 * 1024, ge=1024, le=MIB, description="An HTTP request's URL and headers."
    )
    http_connections: PositiveInt = Field(1_000, description="Open HTTP connections.")
    http_stall_seconds: float = Field(
        10, gt=0, le=3600, description="A TLS handshake, HTTP headers, or a pause in a body."
    )
    http_transfer_seconds: float = Field(
        120, gt=0, le=86400, description="Sending an HTTP body, or taking a reply that waits."
    )
    tool_result_bytes: PositiveInt = Field(64 * MIB, description="One stored tool result.")
    query_seconds: int = Field(10, ge=1, le=3600, description="One SQL query over a result.")
    waiting_turns: int = Field(64, ge=0, description="Turns waiting on one session.")
    running_turns: PositiveInt = Field(10_000, description="Turns in the whole server.")
    agent_depth: int = Field(4, ge=1, le=32, description="Agents and workflows under one turn.")
    run_steps: PositiveInt = Field(1_000, description="Turns that one turn hands to other agents.")
    tool_threads: PositiveInt = Field(256, description="Threads that run synchronous tools.")
    cached_sessions: int = Field(2_000, ge=0, description="Idle sessions kept in memory.")
    cache_bytes: int = Field(128 * MIB, ge=0, description="The text those sessions may hold.")
