"""Loading and validating backends. Nothing here connects to anything."""

import subprocess
import sys

import pytest
from backend_support import Tools, compiler_for, survey
from support import agent_file, outside_folder

from treadle.core.errors import TreadleError
from treadle.validation import validate

HEAD = "apiVersion: loom/v1\nkind: Backend\nname: b\n"  # three lines
REST = "type: rest\nrest:\n  base_url: http://127.0.0.1:1\n"
DUCK = "type: duckdb\ndatabase:\n  dsn: ':memory:'\n"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("type: oracle", ':4: "oracle" is not a supported type of backend. The types are sqlite,'),
        ("type: postgress", 'Did you mean "postgres"?'),
        ("type: grpc\ngrpc: {address: x}", "use the built-in tool grpc_call"),
        ("type: postgres", 'needs "dsn". Add it under "database"'),
        ("type: postgres\ndatabase:\n  dns: x", ':6: unknown key "dns". Did you mean "dsn"?'),
        ("type: postgres\ndatabase:\n  dsn: ${UNSET}", ":6: the variable UNSET is not set"),
        ("type: mysql\ndatabase:\n  dsn: ${SECRET}", ':6: the "dsn" is not valid'),
        ("type: rest\nrest:\n  base_url: ${SECRET}", ':6: "base_url" is not a URL'),
        ("type: sqlite\ndatabase: {dsn: ':memory:'}", ":5: a database in memory would be empty"),
        ("type: mcp\nmcp: {transport: stdio}", 'needs a "command"'),
        (REST + "  auth: {type: basic}", ':7: basic authentication needs "username"'),
        (REST + "  auth_token_env: TREADLE_DB_KEY", ":7: this agent may not read that variable"),
        (
            REST + "  auth_token_env: UNSET",
            'warning: "auth_token_env": the variable UNSET is not set',
        ),
        (REST + "max_rows: 5", ':7: warning: "max_rows" has no effect on a rest backend'),
        (REST + "database: {dsn: x}", ':7: warning: "database" has no effect'),
        (REST + "tool_generation: {tools: [apiget]}", 'Did you mean "api_get"?'),
        (REST + "---\n" + HEAD + REST, ":8: a file holds one backend"),
        (DUCK + "allow_writes: true", ':7: warning: "allow_writes" has no effect on a duckdb'),
        (DUCK + "  views: {v: DROP TABLE t}", ":7: this must be a query that only reads"),
        (DUCK + "health_check: {query: DELETE FROM t}", ":7: this must be a query that only reads"),
        (DUCK + "  files: [{path: a/t.csv}, {path: b/t.csv}]", 'two tables are called "t"'),
        (DUCK + "  files: [{path: backends/b.yaml}]", "must end in one of .csv"),
    ],
)
def test_validate_and_the_server_say_the_same(tmp_path, monkeypatch, text, expected):
    (tmp_path / "backends").mkdir()
    (tmp_path / "backends" / "b.yaml").write_text(HEAD + text)
    monkeypatch.setenv("SECRET", "hunter2")
    monkeypatch.chdir(tmp_path)

    loaded = survey(
        tmp_path, agent_file(backend_path="backends/b.yaml"), SECRET="hunter2"
    ).problems()

    assert validate([tmp_path / "backends" / "b.yaml"]).problems == loaded
    assert any(expected in str(each) for each in loaded), loaded
    assert all(each.place.file == "backends/b.yaml" for each in loaded)
    assert "hunter2" not in str(loaded)


def test_the_ways_to_name_a_backend(tmp_path):
    (tmp_path / "b.yaml").write_text(HEAD + REST)

    def said(**spec):
        return " ".join(map(str, survey(tmp_path, agent_file(**spec)).problems()))

    (built,) = survey(tmp_path, agent_file(backend={"config_file": "./b.yaml"})).built.values()
    assert "b.yaml" in built.revision.files and "api_get" in built.agent.stock.fixed
    assert "warning: there is no such backend file" in said(backend_path="gone.yaml")
    assert "outside the project folder" in said(backend_path="../b.yaml")
    assert 'must be Backend here, not "Agent"' in said(backend_path="agents/a.yaml")
    assert "Keep one" in said(backend_path="b.yaml", backend={"config_file": "b.yaml"})
    assert "warning: the backend has no" in said(backend={"type": "teradata"})
    assert "not a supported type" in said(backend={"type": "teradata", "config": {"dsn": "x"}})
    assert said(backend={"type": "sql", "config": {"driver": "pgx", "dsn": "x"}}) == ""
    quiet = Tools(tmp_path, "postgres", dsn="x", schema_discovery={"enabled": False})
    assert list(quiet.tools) == ["execute_query"]
    assert quiet.tools["execute_query"].contract.timeout > 60


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("mcp", {"mcp": {"command": "true"}}),
        ("sqlite", {"dsn": "../outside.db"}),
        ("file", {"dsn": ".."}),
        ("rest", {"base_url": "http://127.0.0.1:1", "auth_token_env": "SECRET"}),
    ],
)
def test_an_agent_sent_by_rpc_gets_no_program_outside_file_or_variable(tmp_path, kind, config):
    compiler, look = compiler_for(tmp_path, SECRET="hunter2")
    text = agent_file(backend={"type": kind, "config": config})

    with pytest.raises(TreadleError, match=r"sent by RPC|may not read"):
        compiler.plan({"sent.yaml": text.encode()}, look).require_built()


def test_the_server_imports_no_library_of_a_tool_before_it_is_used():
    heavy = "duckdb graphql jsonschema mcp openpyxl psycopg pymysql pypdf sqlglot".split()
    heavy += ["docstring_parser", "treadle.tools.network.fetch", "treadle.tools.backends.sql.offer"]
    program = "import sys, treadle.app, treadle.cli; print(*sys.modules)"

    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()

    assert "treadle.tools.backends.supplier" in loaded and not {*heavy} & {*loaded}


@pytest.mark.parametrize(
    "environ",
    [{}, {"MYSQL_DSN": "al:pw@tcp(127.0.0.1:1)/shop", "API_BASE_URL": "http://127.0.0.1:1/v1"}],
    ids=["defaults", "variables"],
)
def test_looms_sample_backends_load(environ):
    samples = outside_folder("loom", "samples")
    files = sorted((samples / "backends").glob("*.yaml"))
    for file in files:
        found = survey(samples, agent_file(backend_path=f"backends/{file.name}"), **environ)
        (built,) = found.built.values()
        assert built.agent.stock.fixed or built.agent.stock.sources
        assert "unknown key" not in str(built.warnings)
    assert files
