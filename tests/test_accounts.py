"""Where a vendor's key and address come from."""

import asyncio
import base64
import hashlib
import hmac
import os
import re
from contextlib import aclosing
from urllib.parse import quote

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from treadle.core.errors import Fault, ProviderError
from treadle.core.model import Message, ModelRequest, ModelSettings
from treadle.providers import accounts, http
from treadle.providers.accounts import VENDORS, Accounts, connect
from treadle.providers.http import Endpoint
from treadle.providers.selection import Providers
from treadle.providers.variables import VARIABLE_PREFIXES
from treadle.spec.accounts import AccountSpec
from treadle.spec.server import ServerSpec


def account(vendor, environ, server=None, entry=None, named=""):
    known = Accounts(AccountSpec(**server or {}), named, environ)
    return known.account(VENDORS[vendor], None if entry is None else AccountSpec(**entry))


@pytest.mark.parametrize(
    ("vendor", "environ", "url", "header"),
    [
        ("openai", {"OPENAI_API_KEY": "k\n"}, "https://api.openai.com/v1/responses", "authorization"),
        ("openai", {"OPENAI_API_ENDPOINT": "http://h/v1/chat/completions"}, "http://h/v1/chat/completions", None),
        ("anthropic", {"ANTHROPIC_API_KEY": "k", "ANTHROPIC_AUTH_TOKEN": "t"}, "https://api.anthropic.com/v1/messages", "x-api-key"),
        ("anthropic", {"ANTHROPIC_AUTH_TOKEN": "k", "ANTHROPIC_BASE_URL": "http://h/a/"}, "http://h/a/v1/messages", "authorization"),
        ("anthropic", {"ANTHROPIC_API_ENDPOINT": "http://h/v1/messages"}, "http://h/v1/messages", None),
        ("gemini", {"GEMINI_API_KEY": "k"}, "https://generativelanguage.googleapis.com/v1beta/models/m:generateContent", "x-goog-api-key"),
        ("azureopenai", {"AZURE_OPENAI_ENDPOINT": "https://h/", "AZURE_OPENAI_API_KEY": "k"}, "https://h/openai/v1/chat/completions", "api-key"),
        ("azure-openai", {"AZURE_OPENAI_ENDPOINT": "https://h", "AZURE_OPENAI_AD_TOKEN": "k", "OPENAI_API_VERSION": "2024-10-21"}, "https://h/openai/deployments/m/chat/completions?api-version=2024-10-21", "authorization"),
        ("groq", {"GROQ_API_KEY": "k"}, "https://api.groq.com/openai/v1/chat/completions", "authorization"),
        ("deepseek", {"DEEPSEEK_API_KEY": "k"}, "https://api.deepseek.com/chat/completions", "authorization"),
        ("openrouter", {"OPENROUTER_API_KEY": "k"}, "https://openrouter.ai/api/v1/chat/completions", "authorization"),
        ("huggingface", {"HF_TOKEN": "k"}, "https://router.huggingface.co/v1/chat/completions", "authorization"),
        ("vllm", {"VLLM_BASE_URL": "http://h:8000"}, "http://h:8000/v1/chat/completions", None),
        ("ollama", {"OLLAMA_HOST": "h"}, "http://h:11434/api/chat", None),
        ("ollama", {"OLLAMA_HOST": ":1"}, "http://127.0.0.1:1/api/chat", None),
        ("ollama", {"OLLAMA_ENDPOINT": "https://h/v1"}, "https://h/api/chat", None),
        ("bedrock", {"AWS_BEARER_TOKEN_BEDROCK": "k", "AWS_REGION": "eu-west-1"}, "https://bedrock-runtime.eu-west-1.amazonaws.com/model/m/converse", "authorization"),
    ],
)  # fmt: skip
def test_the_usual_variables_are_enough(vendor, environ, url, header):
    found = account(vendor, environ)

    path, _ = found.wire.encode(ModelRequest(ModelSettings(vendor, "m"), "", [], watched=False))
    root, mark, query = found.url.partition("?")
    assert root + path + mark + query == url
    expected = {header: "Bearer k" if header == "authorization" else "k"} if header else {}
    assert dict(found.headers) == expected
    assert found.is_free == (vendor in ("vllm", "ollama")) and hash(found) == hash(
        account(vendor, environ)
    )


def test_every_setting_of_a_vendor_can_be_set():
    for vendor in VENDORS.values():
        names = (*vendor.keys, *vendor.tokens, *vendor.addresses, *vendor.models)
        assert all(name.startswith(VARIABLE_PREFIXES) for name in names if name.isupper())
        assert all(name in AccountSpec.model_fields for name in names if name.islower())


def test_an_entry_beats_the_variables_which_beat_the_server():
    server, environ = {"api_key": "server", "headers": {"A": "1"}}, {"MISTRAL_API_KEY": "variable"}

    assert account("mistral", {}, server, named="mistral").key == "server"
    assert account("mistral", environ, server, {}, "mistral").key == "variable"
    entry = account("mistral", environ, server, {"mistral_api_key": "entry"}, "mistral")
    assert dict(entry.headers) == {"a": "1", "authorization": "Bearer entry"}
    assert "entry" not in repr(entry)
    assert account("mistral", environ, server, {"base_url": "http://h"}, "mistral").headers == ()
    assert account("ollama", {}, server, named="mistral").headers == ()


def test_the_api_follows_the_address_unless_it_is_named():
    def wire(vendor, url, **keys):
        found = account(vendor, {}, entry={"base_url": url, "api_key": "k", **keys}).wire
        return found.dialect.name if hasattr(found, "dialect") else type(found).__name__

    assert wire("openai", "https://eu.api.openai.com/v1") == "Responses"
    assert wire("openai", "https://api.openai.com/v1", api="chat") == "openai"
    assert wire("openai", "https://api.deepseek.com") == "deepseek"
    assert wire("openai", "http://h/v1") == "compatible"
    assert wire("azure-openai", "https://h", api="responses") == "Responses"
    with pytest.raises(ProviderError, match="only one API"):
        wire("gemini", "https://h", api="chat")


@pytest.mark.parametrize(
    ("environ", "server", "expected"),
    [
        ({"HF_TOKEN": "k", "AWS_ACCESS_KEY_ID": "k", "AWS_PROFILE": "p", "OPENAI_API_KEY": " "}, {}, ""),
        ({"OLLAMA_HOST": "h", "GROQ_API_KEY": "k"}, {}, "groq"),
        ({"OLLAMA_HOST": "h", "VLLM_API_KEY": "k"}, {}, "ollama"),
        ({"OPENAI_BASE_URL": "http://h", "ANTHROPIC_API_KEY": "k"}, {}, "openai"),
        ({}, {"bedrock_profile": "p"}, "bedrock"),
        ({}, {"huggingface_token": "k"}, "huggingface"),
    ],
)  # fmt: skip
def test_the_first_vendor_that_is_set_up_for_us(environ, server, expected):
    assert Accounts(AccountSpec(**server), "", environ).first_configured() == expected


@pytest.mark.parametrize(
    ("vendor", "environ", "problem"),
    [
        ("openai", {}, "Set OPENAI_API_KEY"),
        ("openai", {"OPENAI_BASE_URL": "hush:8000"}, "OPENAI_BASE_URL must look like"),
        ("ollama", {"OLLAMA_HOST": "h:hush"}, "OLLAMA_HOST must look like"),
        ("openai", {"OPENAI_BASE_URL": "http://me:hush@localhost/v1"}, "no user or password"),
        ("openai", {"OPENAI_API_KEY": "hush\nlines"}, "Copy it again"),
        ("azure-openai", {"AZURE_OPENAI_API_KEY": "hush"}, "Set AZURE_OPENAI_ENDPOINT"),
        ("azure-openai", {"AZURE_OPENAI_ENDPOINT": "https://a.azure.com"}, "AZURE_OPENAI_API_KEY"),
        ("llamacpp", {}, "Set LLAMACPP_BASE_URL"),
        ("bedrock", {"AWS_ACCESS_KEY_ID": "hush"}, "Set AWS_SECRET_ACCESS_KEY"),
        ("bedrock", {"AWS_REGION": "hush.example/"}, "AWS_REGION must look like"),
    ],
)
def test_a_provider_that_is_set_up_wrongly_says_how(vendor, environ, problem):
    with pytest.raises(ProviderError, match=problem) as caught:
        account(vendor, environ)
    assert caught.value.fault == Fault.SETUP and "hush" not in caught.value.message


def test_only_signing_needs_the_extra(monkeypatch):
    monkeypatch.setattr(accounts, "find_spec", lambda _: None)

    assert account("bedrock", {"AWS_BEARER_TOKEN_BEDROCK": "k"}).aws is None
    with pytest.raises(ProviderError, match=r"treadle\[bedrock\]"):
        account("bedrock", {})


def signature(request, body, secret):
    """By AWS's recipe, from the request as it arrived."""
    scope, names = re.search(
        r"=\w+/(\S+), SignedHeaders=(\S+),", request.headers["authorization"]
    ).groups()
    headers = "".join(f"{name}:{request.headers[name]}\n" for name in names.split(";"))
    lines = ["POST", quote(request.raw_path), "", headers, names, hashlib.sha256(body).hexdigest()]
    digest = hashlib.sha256("\n".join(lines).encode()).hexdigest()
    key = f"AWS4{secret}".encode()
    for part in (
        *scope.split("/"),
        f"AWS4-HMAC-SHA256\n{request.headers['x-amz-date']}\n{scope}\n{digest}",
    ):
        key = hmac.digest(key, part.encode(), "sha256")
    return f"{scope} {key.hex()}"


async def test_bedrock_calls_are_signed_with_a_profiles_keys(tmp_path, monkeypatch):
    (tmp_path / "keys").write_text(
        "[work]\naws_access_key_id=AKIDHUSH\naws_secret_access_key=hush\naws_session_token=hush-token"
    )
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "none"))
    checked = []

    async def refuse(request):
        sent = request.headers["authorization"].rpartition("=")[2]
        checked.append((signature(request, await request.read(), "hush"), sent))
        return web.json_response({"message": str(dict(request.headers))}, status=403)

    async def failure(profile):
        entry = {"base_url": str(server.make_url("")), "bedrock_profile": profile}
        request = ModelRequest(ModelSettings("bedrock", "arn:aws/m:0"), "", [Message("user", "Hi")])
        async with aclosing(connect(account("bedrock", {}, entry=entry), 10)) as provider:
            with pytest.raises(ProviderError) as caught:
                await anext(provider.stream(request))
        return caught.value

    app = web.Application()
    app.router.add_post("/{path:.*}", refuse)
    async with TestServer(app, host="127.0.0.1") as server:
        refused, unknown = await failure("work"), await failure("play")

    ((expected, sent),) = checked
    assert expected.endswith(f"/us-west-2/bedrock/aws4_request {sent}")
    assert refused.fault == Fault.AUTH and "hush" not in refused.message.lower()
    assert unknown.fault == Fault.SETUP and "ProfileNotFound" in unknown.message


def test_a_pool_entry_is_told_of_keys_that_are_another_vendors(tmp_path, caplog):
    keys = {"openai_api_key": "a", "azure_openai_api_key": "b", "api": "chat"}
    spec = ServerSpec(
        providers=[{"name": "fast", "provider": "openai", **keys}], active_provider="fast"
    )
    Providers(spec, {}, tmp_path).check()
    assert "entry=fast keys=['azure_openai_api_key']" in caplog.text


@pytest.mark.parametrize("scheme", ["http", "https"])
async def test_a_proxy_gets_its_credentials_and_no_error_shows_them(monkeypatch, scheme):
    heads = []

    async def refuse(reader, writer):
        heads.append(await reader.readuntil(b"\r\n\r\n"))
        writer.write(b"HTTP/1.1 407 No\r\ncontent-length: 0\r\n\r\n")
        writer.close()

    async with await asyncio.start_server(refuse, "127.0.0.1", 0) as proxy:
        port = proxy.sockets[0].getsockname()[1]
        monkeypatch.setenv(
            f"{scheme}_proxy", f"http://secret-user:secret%E2%82%AC@127.0.0.1:{port}"
        )
        monkeypatch.setenv("no_proxy", "unused.invalid")
        endpoint = Endpoint("openai", f"{scheme}://model.invalid/v1", 5)
        async with aclosing(endpoint):
            with pytest.raises(ProviderError, match="407") as caught:
                await anext(endpoint.post("/chat", b"{}"))
    assert base64.b64encode("secret-user:secret€".encode()) in heads[0]
    assert "secret" not in caught.value.message


@pytest.mark.parametrize(
    "start", ["http://u:secret#x", "http://u:secret/x", "u:123/secret", "socks5://u:secret"]
)
def test_an_unusable_proxy_is_refused_by_its_variables_name(monkeypatch, start):
    monkeypatch.setenv("https_proxy", f"{start}@proxy.invalid:3128")
    monkeypatch.setenv("no_proxy", "unused.invalid")
    with pytest.raises(ProviderError, match="HTTPS_PROXY is no address") as caught:
        Endpoint("openai", "https://model.invalid/v1", 5)
    assert "secret" not in caught.value.message and caught.value.__context__ is None


@pytest.mark.parametrize("content", [None, "no certificate"])
def test_unreadable_trusted_certificates_are_a_fault_of_the_setup(monkeypatch, tmp_path, content):
    if content:
        (tmp_path / "roots.pem").write_text(content)
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "roots.pem"))
    http._trusted.cache_clear()
    with pytest.raises(ProviderError, match="SSL_CERT_FILE") as caught:
        Endpoint("openai", "https://model.invalid/v1", 5)
    assert caught.value.fault is Fault.SETUP


async def test_a_provider_that_reads_no_request_times_out(monkeypatch):
    heads, writers = [], []

    async def deaf(reader, writer):
        writers.append(writer)
        heads.append(await reader.readuntil(b"\r\n\r\n"))

    monkeypatch.setattr(http, "_CONNECT_SECONDS", 1)
    async with await asyncio.start_server(deaf, "127.0.0.1", 0) as server:
        endpoint = Endpoint("openai", f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", 0.1)
        async with aclosing(endpoint):
            with pytest.raises(ProviderError, match="timed out"):
                await anext(endpoint.post("/chat", b"x" * 30_000_000))
        writers[0].transport.abort()
    assert b"accept-encoding: identity" in heads[0].lower()
