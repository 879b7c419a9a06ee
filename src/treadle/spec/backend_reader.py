"""From an agent's `backend` block, or a backend file, to one checked form."""

import posixpath

from msgspec import Struct

from treadle.spec.backend import (
    BackendConfig,
    BackendFileSpec,
    BackendSpec,
    GraphqlSpec,
    RestSpec,
    SharedKeys,
)
from treadle.spec.conform import conform
from treadle.spec.decoding import decode
from treadle.spec.layouts import is_backend
from treadle.spec.problems import Place, Report, did_you_mean, rejected
from treadle.spec.project import Definition
from treadle.spec.sources import Sources
from treadle.spec.tree import Map, describe, locate
from treadle.spec.yaml_file import parse_yaml

_SHARED = {"max_bytes", "tool_generation", "health_check"}
_SQL = {"dsn", "driver", "max_connections", "connection_timeout_seconds", "query_timeout_seconds"}
_SQL |= {"max_rows", "schema_discovery", *_SHARED}
_SERVER = {"max_idle_connections", "enable_ssl", "ssl_cert_path", "allow_writes", *_SQL}
_DUCKDB = {"files", "views", "memory_bytes", "vector_search", *_SQL}
# For each type: its block in a file, the keys of which it needs one, and the keys that it uses.
_TYPES = {
    "sqlite": ("database", ["dsn"], {"allow_writes", *_SQL}),
    "postgres": ("database", ["dsn"], _SERVER),
    "mysql": ("database", ["dsn"], _SERVER),
    "duckdb": ("database", ["dsn", "files"], _DUCKDB),
    "rest": ("rest", ["base_url"], {"allow_writes", *RestSpec.model_fields, *_SHARED}),
    "graphql": ("graphql", ["endpoint"], {"allow_writes", *GraphqlSpec.model_fields, *_SHARED}),
    "file": ("database", ["dsn"], {"dsn", "allow_writes", "tool_generation"}),
    "mcp": ("", ["mcp"], {"mcp"}),
}
_SPELLINGS = {
    "sqlite3": "sqlite",
    "postgresql": "postgres",
    "pgx": "postgres",
    "mariadb": "mysql",
    "rest-api": "rest",
    "rest_api": "rest",
}
_INSTEAD = {
    "supabase": ' For Supabase, use "postgres" with its connection string.',
    "grpc": " For a gRPC service, use the built-in tool grpc_call.",
    "sql": ' With "sql", name one of the databases as "driver".',
}


class Backend(Struct, frozen=True):
    name: str
    type: str
    description: str
    config: BackendConfig
    tree: Map  # laid out as `config` is
    folder: str = ""  # of its file, in the project
    is_sent: bool = False  # written by a client, and not by whoever runs the server

    def place(self, *path: str | int) -> Place:
        return locate(self.tree, path)[1]


def backend_of(definition: Definition, sources: Sources, report: Report) -> Backend | None:
    """Raises SpecError."""
    spec = definition.spec
    inline = spec.backend or BackendSpec()
    ways = {
        ("backend", "config"): inline.config,
        ("backend", "config_file"): inline.config_file,
        ("backend_path",): spec.backend_path,
    }
    used = [key for key, value in ways.items() if value]
    if len(used) > 1:
        first, second = (".".join(key) for key in used[:2])
        raise rejected(
            definition.place(*used[1]), f'"{first}" and "{second}" both name a backend. Keep one.'
        )
    if inline.config:
        return _inline(definition, inline, sources, report)
    if path := backend_file_of(definition):
        place = definition.place(*(used[0] if used else ("metadata", "backend_path")))
        return _referenced(path, place, sources, report)
    if spec.backend:
        report.warn(
            definition.place("backend"),
            'the backend has no "config" or "config_file", so it gives no tools.',
        )
    return None


def backend_file_of(definition: Definition) -> str:
    """The path as written, if the agent names one."""
    spec = definition.spec
    inline = spec.backend.config_file if spec.backend else ""
    return inline or spec.backend_path or spec.metadata.get("backend_path", "")


def read_backend_file(file: str, data: bytes, sources: Sources, report: Report) -> Backend:
    """Raises SpecError."""
    trees = parse_yaml(file, decode(file, data, sources.limits), sources.limits, report)
    found = [tree for tree in trees if isinstance(tree, Map) and is_backend(tree)]
    if not found:
        if other := next((tree.get("kind") for tree in trees if isinstance(tree, Map)), None):
            raise rejected(other.place, f'"kind" must be Backend here, not {describe(other)}.')
        raise rejected(Place(file), 'this is no backend file. Start it with "kind: Backend".')
    if len(found) > 1:
        raise rejected(found[1].place, "a file holds one backend. Give this one its own file.")
    tree = found[0].without("apiVersion", "kind")
    spec = conform(tree, BackendFileSpec, sources.variables, report)
    kind = _type(spec.type, spec.database.driver if spec.database else "", tree.places["type"])
    own, values = _TYPES[kind][0], {key: getattr(spec, key) for key in SharedKeys.model_fields}
    for name in ("database", "rest", "graphql"):
        block, node = getattr(spec, name), tree.get(name)
        if block and name == own and isinstance(node, Map):
            values, tree = values | dict(block), tree.overlaid(node)
        elif block:
            report.warn(tree.places[name], f'"{name}" has no effect on a {kind} backend.')
    config = BackendConfig.model_construct(**values)
    backend = Backend(spec.name, kind, spec.description, config, tree, posixpath.dirname(file))
    return _checked(backend, own, report)


def _referenced(written: str, place: Place, sources: Sources, report: Report) -> Backend | None:
    path = posixpath.normpath(written.replace("\\", "/"))
    if path.startswith(("/", ".")) or "\0" in path or sources.exists(path):
        return read_backend_file(*sources.referenced(written, place), sources, report)
    report.warn(
        place,
        "there is no such backend file, so its tools are left out. "
        "Paths are relative to the project folder (--dir).",
    )
    return None


def _inline(definition: Definition, spec: BackendSpec, sources: Sources, report: Report) -> Backend:
    tree = locate(definition.tree, ("backend", "config"))[0]
    assert spec.config and isinstance(tree, Map)
    kind = _type(spec.type, spec.config.driver, definition.place("backend", "type"))
    is_sent = sources.variables.allowed is not None
    backend = Backend(spec.name or kind, kind, spec.description, spec.config, tree, "", is_sent)
    return _checked(backend, "config", report)


def _type(written: str, driver: str, place: Place) -> str:
    name = (driver.lower() or written) if written == "sql" else written
    if (kind := _SPELLINGS.get(name, name)) in _TYPES:
        return kind
    cause = f'"{name[:40]}" is not a supported type of backend' if name else '"type" is missing'
    hint = _INSTEAD.get(name) or did_you_mean(name, _TYPES)
    raise rejected(place, f"{cause}. The types are {', '.join(_TYPES)}.{hint}")


def _checked(backend: Backend, block: str, report: Report) -> Backend:
    _, needed, used = _TYPES[backend.type]
    config, idle = backend.config, f"has no effect on a {backend.type} backend"
    if not any(getattr(config, key) for key in needed):
        wanted = " or ".join(f'"{key}"' for key in needed)
        where = f' under "{block}"' if block else ""
        raise rejected(backend.place(), f"a {backend.type} backend needs {wanted}. Add it{where}.")
    for key, field in BackendConfig.model_fields.items():
        # "capabilities" has had its warning.
        if key not in {*used, "capabilities"} and getattr(config, key) != field.default:
            report.warn(backend.place(key), f'"{key}" {idle}.')
    driver = config.driver.lower()
    if "driver" in used and _SPELLINGS.get(driver, driver) not in ("", backend.type):
        report.warn(backend.place("driver"), f'this "driver" {idle}.')
    unused = "query" if backend.type == "rest" else "endpoint"
    if "health_check" in used and config.health_check and getattr(config.health_check, unused):
        report.warn(backend.place("health_check", unused), f'"{unused}" {idle}.')
    return backend
