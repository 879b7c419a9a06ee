"""The keys of backends, in an agent and in a file of `kind: Backend`."""

from typing import Annotated, Literal

from pydantic import Field

from treadle.spec.fields import ANY_CASE, Count, FreeForm, NoEffect, Prose, Spec, not_yet
from treadle.spec.limits import MIB
from treadle.spec.mcp import McpServerSpec

AuthType = Annotated[
    Literal["none", "bearer", "apikey", "api_key", "basic", "oauth", "oauth2"], ANY_CASE
]
Seconds = Annotated[Count, Field(le=3600)]
_TYPES = "`sqlite`, `postgres`, `mysql`, `duckdb`, `rest`, `graphql`, `file` or `mcp`."


class DataFileSpec(Spec):
    path: str = Field(description="A CSV, Parquet or JSON file, or a `glob*` of them.")
    name: str = Field("", description="Its table's name. Default: the file's.")
    delimiter: str = Field("", max_length=4, description="CSV. Default: detected.")
    header: bool = Field(True, description="CSV: whether the first row names the columns.")
    skip_rows: int | None = Field(
        None, ge=0, lt=2**31, description="CSV: lines above the first row. Default: detected."
    )
    decimal_separator: Literal[".", ","] = Field(".", description="CSV: or `,`.")
    date_format: str = Field("%Y-%m-%d", description="CSV: other dates stay text.")
    null_values: tuple[str, ...] = Field((), description="CSV: what else means an empty cell.")


class VectorSearchSpec(Spec):
    table: str = Field(description="A table or view that holds vectors.")
    column: str = Field("embedding", description="Made by the server's `embedding` model.")
    result_columns: tuple[str, ...] = Field((), description="To return. Default: all the others.")


class DatabaseSpec(Spec):
    dsn: str = Field("", repr=False, description="The connection string, file or folder.")
    driver: str = Field("", description="Which database `type: sql` means.")
    max_connections: Count = Field(10, description="Queries that run at once.")
    max_idle_connections: int = Field(2, ge=0, description="Kept open for a minute after use.")
    connection_timeout_seconds: Seconds = Field(30, description="The wait for a connection.")
    query_timeout_seconds: Seconds = Field(30, description="Then the database stops the query.")
    enable_ssl: bool = Field(False, description="Refuse a connection without TLS.")
    ssl_cert_path: str = Field("", description="A CA certificate to verify the server with.")
    files: tuple[DataFileSpec, ...] = Field((), description="DuckDB: files to show as tables.")
    views: dict[str, str] = Field({}, description="DuckDB: a SELECT for each name.")
    memory_bytes: int = Field(
        512 * MIB, ge=MIB, lt=2**62, description="DuckDB: the memory for one query."
    )
    vector_search: VectorSearchSpec | None = Field(None, description="DuckDB: adds `find_similar`.")


class ServiceAuthSpec(Spec):
    type: AuthType = Field("bearer", description="Or `apikey`, `basic`, `oauth2` or `none`.")
    token: str = Field("", repr=False, description="The token or key. It is never refreshed.")
    header_name: str = Field("", description="Default: Authorization; for a key, X-API-Key.")
    username: str = Field("", description="For `basic`.")
    password: str = Field("", repr=False, description="For `basic`.")


class RetryPolicySpec(Spec):
    max_retries: int | None = Field(None, ge=0, le=10, description="The same as `max_retries`.")
    backoff_multiplier: float = Field(2, ge=1, le=10, description="How each wait grows.")
    max_backoff_seconds: Seconds = Field(10, description="The longest wait.")


class _HttpKeys(Spec):
    auth: ServiceAuthSpec | None = Field(None, description="Credentials for each request.")
    auth_type: AuthType | None = Field(None, description="The same as `auth.type`.")
    auth_token_env: str = Field("", description="The variable that holds `auth.token`.")
    api_key_env: str = Field("", description="The same, for a key.")
    headers: dict[str, str] = Field({}, repr=False, description="Sent with each request.")
    timeout_seconds: Seconds = Field(30, description="For each request.")
    max_retries: int = Field(0, ge=0, le=10, description="Further tries of a call that only reads.")
    retry_delay_seconds: float = Field(1, ge=0, le=60, description="The first wait.")
    retry_policy: RetryPolicySpec = RetryPolicySpec()
    rate_limit: Annotated[FreeForm | None, not_yet("rate limits")] = None


class RestSpec(_HttpKeys):
    base_url: str = Field("", repr=False, description="REST: no call can leave it.")


class GraphqlSpec(_HttpKeys):
    endpoint: str = Field("", repr=False, description="GraphQL: its URL.")


class SchemaDiscoverySpec(Spec):
    enabled: bool = Field(True, description="Offer `list_tables` and `describe_table`.")
    cache_ttl_seconds: int = Field(0, ge=0, description="How long their answers are kept.")
    include_tables: tuple[str, ...] = Field((), description="The only tables, by name or `glob*`.")
    exclude_tables: tuple[str, ...] = Field((), description="Tables that no tool shows or reads.")


class ToolGenerationSpec(Spec):
    tools: tuple[str, ...] = Field((), description="The only tools to offer. Default: all.")
    enable_all: bool = Field(False, description="Offer all, whatever `tools` lists.")


class HealthCheckSpec(Spec):
    enabled: bool = Field(True, description="Show an outage in the agent's status.")
    interval_seconds: Count = Field(60, description="Between checks, from the first turn on.")
    timeout_seconds: Seconds = Field(10, description="For one check.")
    query: str = Field("", description="SQL or GraphQL. Default: a trivial one.")
    endpoint: str = Field("", description="REST: the path to GET. Default: `base_url` itself.")


class SharedKeys(Spec):
    allow_writes: bool = Field(False, description="Add the tool that changes data.")
    max_rows: Count = Field(1000, description="In one result.")
    max_bytes: Count = Field(MIB, description="In one result.")
    schema_discovery: SchemaDiscoverySpec = SchemaDiscoverySpec()
    tool_generation: ToolGenerationSpec = ToolGenerationSpec()
    health_check: HealthCheckSpec | None = Field(None, description="Default: no checks.")
    mcp: McpServerSpec | None = Field(None, description="MCP: as in the server's `mcp.servers`.")
    capabilities: Annotated[FreeForm | None, NoEffect("the type decides what it can do")] = None


class BackendConfig(SharedKeys, GraphqlSpec, RestSpec, DatabaseSpec):
    """The keys of every type, side by side. A file has some of them in blocks."""


class BackendSpec(Spec):
    name: str = Field("", description="What messages call it.")
    type: Annotated[str, ANY_CASE] = Field("", description=_TYPES)
    description: Annotated[str, Prose()] = Field("", description="Tells the model what it holds.")
    config: BackendConfig | None = Field(None, description="Where it is, and its limits.")
    config_file: str = Field("", description="The same as `backend_path`.")


class BackendFileSpec(SharedKeys):
    name: str = Field(description="What messages call it.")
    type: Annotated[str, ANY_CASE] = Field(description=_TYPES)
    description: Annotated[str, Prose()] = Field("", description="Tells the model what it holds.")
    database: DatabaseSpec | None = Field(None, description="For databases and `file`.")
    rest: RestSpec | None = Field(None, description="For `rest`.")
    graphql: GraphqlSpec | None = Field(None, description="For `graphql`.")
