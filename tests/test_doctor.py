"""`treadle doctor`. Every provider that it asks is a server of the test's own."""

import shutil
import sys
from types import SimpleNamespace

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from cli_support import Treadle
from import_support import files_in
from mcp_support import server_file
from support import agent_file, one_agent, weave
from wire_support import account_of

from treadle.core.model import ModelSettings
from treadle.doctor.models import Use, check_models
from treadle.doctor.storage import check_storage
from treadle.spec.settings import load_settings
from treadle.store.keys import DatabaseKey
from treadle.store.opening import open_for_writing
from treadle.testing import Server

API_KEY, DB_KEY = "sk-never-to-be-printed", "ab" * 32


@pytest.fixture
async def provider():
    async def answer(request):
        provider.asked.append(f"{request.method} {request.path}")
        if request.headers.get("x-goog-api-key", API_KEY) != API_KEY:
            return web.json_response({"error": {"message": "API key not valid."}}, status=400)
        if request.headers.get("authorization", f"Bearer {API_KEY}") != f"Bearer {API_KEY}":
            return web.json_response({"error": request.headers["authorization"]}, status=401)
        name = "small:latest" if request.path == "/api/tags" else "models/small"
        return web.json_response({"data": [{"id": "small"}], "models": [{"name": name}]})

    app = web.Application()
    app.router.add_route("*", "/{path:.*}", answer)
    async with TestServer(app, host="127.0.0.1") as provider:
        provider.asked, provider.url = [], str(provider.make_url("/v1"))
        yield provider


def project(tmp_path, files, **env):
    unstarted = Server(tmp_path / "project", env={"XDG_CONFIG_HOME": str(tmp_path / "config")})
    del unstarted.env["TREADLE_DB_KEY"]
    for path, content in files.items():
        unstarted.write(path, content)
    return Treadle(unstarted.env | env, unstarted.root)


def told(findings, level):
    return "\n".join(
        f"{f['check']}: {f['message']} {f['fix']}" for f in findings if f["level"] == level
    )


async def test_a_new_project_is_sound_and_nothing_is_made(tmp_path, provider):
    files = one_agent(llm={"provider": "openai", "model": "small"}) | {
        "treadle.yaml": server_file({"crm": {"command": sys.executable}})
    }
    treadle = project(tmp_path, files, OPENAI_BASE_URL=provider.url, OPENAI_API_KEY=API_KEY)
    before = files_in(tmp_path)

    result = await treadle("doctor")

    assert files_in(tmp_path) == before
    assert provider.asked == ["GET /v1/models"]
    for phrase in ("answers, and lists it", "first start makes", '"crm" runs', "0 errors"):
        assert phrase in result.out


@pytest.mark.slow
async def test_each_fault_has_its_fix_and_no_secret_is_printed(tmp_path, provider):
    coder = {"tools": {"builtin": ["run_python"]}, "config": {"allow_code_execution": True}}
    files = {
        "agents/coder.yaml": agent_file(
            "coder", llm={"provider": "openai", "model": "${OPENAI_API_KEY}"}, **coder
        ),
        "agents/llama.yaml": agent_file("llama", llm={"provider": "ollama", "model": "big"}),
        "agents/typo.yaml": agent_file("typo", sytem_prompt="Oops."),
        "treadle.yaml": server_file({"crm": {"command": "crm --token never-to-be-printed"}}),
        "db.key": DB_KEY,
    }
    env = {"OPENAI_BASE_URL": provider.url, "OPENAI_API_KEY": f"{API_KEY}-wrong"}
    env |= {"OLLAMA_HOST": provider.url, "TREADLE_DB_KEY_FILE": "db.key", "PATH": str(tmp_path)}
    treadle = project(tmp_path, files, **env)
    (treadle.cwd / "db.key").chmod(0o644)

    result = await treadle("doctor", "--json", status=1)

    findings = result.json["findings"]
    assert all(each["fix"] for each in findings if each["level"] != "ok")
    for phrase in ("agents/typo.yaml:7: ", "refuses the key", "coder cannot run code", "crm.args"):
        assert phrase in told(findings, "error")
    for phrase in ("`chmod 600 db.key`", "`ollama pull big`"):
        assert phrase in told(findings, "warning")
    assert "never-to-be" not in result.out + result.err and DB_KEY not in result.out + result.err


@pytest.mark.parametrize(
    ("vendor", "key", "asked", "phrase"),
    [
        ("anthropic", API_KEY, ["GET /v1/models"], "answers, and lists it"),
        ("gemini", API_KEY, ["GET /v1/models"], "answers, and lists it"),
        ("gemini", "wrong", ["GET /v1/models"], "refuses the key (HTTP 400)"),
        ("ollama", API_KEY, ["GET /api/tags"], "answers, and lists it"),
        ("azure-openai", API_KEY, ["GET /v1/models"], "answers."),
        ("bedrock", API_KEY, [], "no free call"),
    ],
)
async def test_each_vendor_is_asked_only_what_is_free(provider, vendor, key, asked, phrase):
    account = account_of(vendor, base_url=provider.url, api_key=key)
    settings = ModelSettings(vendor, "small")
    model = SimpleNamespace(account=account, settings=settings, problem=None, label=vendor)

    (finding,) = await check_models([Use(model, ["support"])])

    assert provider.asked == asked and phrase in finding.message


@pytest.mark.slow
@pytest.mark.sqlite_only
async def test_it_works_beside_a_server_and_leaves_a_stopped_one_as_it_is(serve, model):
    server = await serve(one_agent())
    model.otherwise = "Hello."
    await weave(server, "Hi")

    result = await Treadle(server.env)("doctor", "--dir", server.root, "--data", server.data)

    for phrase in ("The key opens", "no damage", "A server holds the lock"):
        assert phrase in result.out
    assert (await weave(server, "Hi")).text == "Hello." and len(model.requests) == 2
    await server.stop()
    before = files_in(server.data)
    findings = check_storage(load_settings(server.root, server.data, environ=server.env))
    assert "The quick check finds no damage." in [each.message for each in findings]
    assert files_in(server.data) == before


@pytest.mark.parametrize(
    ("env", "sql", "phrase"),
    [
        ({"TREADLE_DB_KEY": "cd" * 32}, "", "Wrong key: the one from TREADLE_DB_KEY"),
        ({"TREADLE_DB_KEY": ""}, "", "exists, but its key is not at"),
        ({"TREADLE_DB_KEY": "", "TREADLE_DB_KEY_FILE": "gone.key"}, "", "Cannot read the key"),
        ({}, "PRAGMA user_version = 999", "Upgrade Treadle"),
        ({}, "INSERT INTO blobs VALUES ('x', zeroblob(50000))", "`treadle db restore BACKUP`"),
    ],
)
def test_a_store_that_cannot_serve_is_explained_and_not_touched(tmp_path, env, sql, phrase):
    path = tmp_path / "data" / "treadle.db"
    path.parent.mkdir()
    db = open_for_writing(path, DatabaseKey(DB_KEY, ""))
    db.execute(sql)
    db.close()
    if "blobs" in sql:
        content = path.read_bytes()
        path.write_bytes(content[:-20_000] + b"\xff" * 100 + content[-19_900:])
    environ = {"TREADLE_DB_KEY": DB_KEY, "XDG_CONFIG_HOME": str(tmp_path / "config")} | env
    before = files_in(tmp_path)

    findings = list(check_storage(load_settings(tmp_path, path.parent, environ=environ)))

    assert phrase in told([each._asdict() for each in findings], "error")
    assert files_in(tmp_path) == before


@pytest.mark.parametrize(("free", "level"), [(2**20, "error"), (2**28, "warning"), (2**31, "ok")])
def test_room_on_the_disk(tmp_path, monkeypatch, free, level):
    usage = shutil.disk_usage(tmp_path)._replace(free=free)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)

    findings = check_storage(load_settings(tmp_path, environ={"TREADLE_DB_KEY": DB_KEY}))

    assert [each.level for each in findings if each.check == "disk"] == [level]


@pytest.mark.slow
async def test_a_provider_that_is_down_or_has_no_key_and_bad_settings(tmp_path, provider):
    files = {
        "agents/a.yaml": agent_file("a", llm={"provider": "ollama"}),
        "agents/b.yaml": agent_file("b", llm={"provider": "openai"}),
    }
    treadle = project(tmp_path, files, OLLAMA_HOST=provider.url)
    await provider.close()

    errors = told((await treadle("doctor", "--json", status=1)).json["findings"], "error")
    assert "does not answer" in errors and "Set OPENAI_API_KEY" in errors

    (treadle.cwd / "treadle.yaml").write_text("server:\n  port: many\n")
    assert "treadle.yaml:2: " in (await treadle("doctor", status=1)).out


@pytest.mark.slow
async def test_suggested_commands_name_the_project_that_was_examined(tmp_path, provider):
    treadle = project(tmp_path, {"treadle.yaml": "server: {port: many}"}, OLLAMA_HOST=provider.url)
    treadle.cwd = tmp_path

    shown = await treadle("doctor", "--dir", "project", "--data", "my data", status=1)
    assert "`treadle doctor --dir project --data 'my data'`" in shown.out

    (tmp_path / "project" / "treadle.yaml").unlink()
    assert "`treadle init project`" in (await treadle("doctor", "--dir", "project")).out
