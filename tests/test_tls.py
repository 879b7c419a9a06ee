"""TLS on both ports, and its clients."""

import asyncio
import codecs
import os
import ssl
import stat
import time

import grpc
import pytest
from cli_support import Treadle, client_of
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from grpc_health.v1 import health_pb2, health_pb2_grpc
from support import one_agent
from tls_support import Visitor, issue

import treadle
from treadle._proto.loom.v1 import server_pb2, tls_pb2
from treadle.api.tls.source import Source
from treadle.client import CallError, Client, Tls
from treadle.core.errors import StartupError
from treadle.core.tool import ToolError
from treadle.doctor.access import check_tls
from treadle.spec.problems import SpecError
from treadle.spec.settings import load_settings
from treadle.testing import Server, eventually
from treadle.testing.server import ServerExited
from treadle.tools.files.folder import Folder
from treadle.tools.files.guard import Guard

CA, CLIENTS = issue("ca"), issue("clients")
FIRST = issue("first", CA)
FILES = "cert_file: certs/tls.crt, key_file: certs/tls.key"
MANUAL = f"{{manual: {{{FILES}}}}}"
MUTUAL = f"{{manual: {{{FILES}, ca_file: certs/ca.crt, require_client_cert: true}}}}"
STATUS = tls_pb2.GetTLSStatusRequest()


def mount(root, cert=FIRST.cert, key=FIRST.key, ca=CLIENTS.cert):
    """As Kubernetes updates a secret: a new folder, and one link swapped."""
    folder = root / "certs"
    (version := folder / f"..{time.monotonic_ns()}").mkdir(parents=True)
    for name, content in {"tls.crt": cert, "tls.key": key, "ca.crt": ca}.items():
        (version / name).write_bytes(content)
        if not (folder / name).is_symlink():
            (folder / name).symlink_to(f"..data/{name}")
    (folder / "..new").symlink_to(version.name)
    (folder / "..new").replace(folder / "..data")


def settings_of(root, tls):
    root.mkdir(exist_ok=True)
    (root / "treadle.yaml").write_text(f"server: {{poll_seconds: 0.05, tls: {tls}}}")
    return load_settings(root, environ={})


def server_with(tmp_path, model, tls, **client):
    env = {f"TREADLE_TLS_{name.upper()}": str(value) for name, value in client.items()}
    server = Server(tmp_path / "project", model, scratch=tmp_path, env=env, http=True)
    settings_of(server.root, tls)
    for path, content in one_agent().items():
        server.write(path, content)
    return server


async def refusal(address, tls):
    async with Client(address, tls=tls) as client:
        with pytest.raises(CallError) as raised:
            await client.connect()
    assert raised.value.cause == "tls" and not raised.value.retryable
    return raised.value.message


async def test_mutual_tls_follows_its_files_on_both_ports(tmp_path, model):
    ca, ada = CA.save(tmp_path, "ca")["cert_file"], issue("ada", CLIENTS).save(tmp_path, "ada")
    newer = issue("newer clients")
    bob = issue("bob", newer).save(tmp_path, "bob")
    server = server_with(tmp_path, model, MUTUAL, ca_file=ca, **ada)
    mount(
        server.root, *(codecs.BOM_UTF8 + p.replace(b"\n", b"\r\n") for p in (FIRST.cert, FIRST.key))
    )

    def served(**client):
        return [Visitor(each, ca, **client).visit() for each in (server.address, server.url)]

    async def status():
        return await server.client.loom.GetTLSStatus(STATUS)

    async with server:
        model.otherwise = "Hello."
        assert (await server.client.ask("Hi", agent="support")).text == "Hello."
        assert served(**ada) == ["first", "first"]
        assert served() == served(**bob) == [None, None]
        told = await status()
        assert (told.mode, told.certificate.issuer) == ("manual", "CN=ca")
        assert told.certificate.domains == ["agents.test", "127.0.0.1"]
        assert told.certificate.valid and told.certificate.days_until_expiry == 89
        config = await server.client.loom.GetServerConfig(server_pb2.GetServerConfigRequest())
        assert config.tls.enabled and config.tls.manual.require_client_cert

        # Each way to get it wrong has its own words.
        address = server.address
        assert "speaks TLS, and this client does not" in await refusal(address, False)
        assert "--tls-ca-file" in await refusal(address, Tls(ca_file=bob["cert_file"]))
        assert "wants a client certificate" in await refusal(address, Tls(ca_file=ca))
        assert "refuses this client's" in await refusal(address, Tls(ca_file=ca, **bob))
        misnamed = Tls(ca_file=ca, server_name="other.test", **ada)
        assert "--tls-server-name" in await refusal(address, misnamed)
        assert "gRPC port" in await refusal(server.url[8:], Tls(ca_file=ca, **ada))
        async with Client(address, tls=Tls(ca_file=ca, server_name="agents.test", **ada)) as named:
            await named.connect()

        stream = health_pb2_grpc.HealthStub(server.client.channel).Watch(
            health_pb2.HealthCheckRequest()
        )
        await stream.read()
        second = issue("second", CA, key=rsa.generate_private_key(65537, 2048))
        mount(server.root, second.cert)
        await eventually(lambda: "the last good ones serve" in server.log)
        renewed = await server.client.loom.RenewCertificate(tls_pb2.RenewCertificateRequest())
        assert not renewed.success and "does not match" in renewed.error
        assert "does not match" in (await status()).renewal.last_error
        assert served(**ada) == ["first", "first"]
        assert server.log.count("the last good ones serve") == 1

        mount(server.root, second.cert, second.key)
        await eventually(lambda: served(**ada) == ["second", "second"])
        assert (await status()).renewal.last_attempt_success

        regulars = [
            Visitor(each, ca, version=version, **ada)
            for each in (server.address, server.url)
            for version in (ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3)
        ]
        assert all(each.visit() and each.visit() and each.has_resumed for each in regulars)
        mount(server.root, second.cert, second.key, newer.cert)
        await eventually(lambda: served(**bob) == ["second", "second"])
        assert [each.visit() for each in regulars] == [None] * 4

        assert not stream.done()
        stopping = asyncio.create_task(server.stop())
        assert (await stream.read()).status == health_pb2.HealthCheckResponse.NOT_SERVING
        assert await stopping == 0
    assert "Traceback" not in server.log and "PRIVATE KEY" not in server.log


@pytest.mark.parametrize(
    ("tls", "words"),
    [
        ("{enabled: true}", "needs manual.cert_file and manual.key_file, or mode: self-signed"),
        ("{manual: {cert_file: a}}", "needs manual.cert_file and manual.key_file"),
        ("{manual: {require_client_cert: true}}", "needs manual.cert_file"),
        ("{mode: self-signed, manual: {require_client_cert: true}}", "needs manual.ca_file"),
        ("{enabled: true, mode: letsencrypt}", "Run certbot"),
        ("{letsencrypt: {domains: [a.test]}}", "Run certbot"),
        ("{self_signed: {ip_addresses: [a.test]}}", "Names go in hostnames"),
        ("{self_signed: {hostnames: ['https://a.test']}}", "bare ASCII names"),
    ],
)
def test_settings_that_cannot_be_served_are_refused(tmp_path, tls, words):
    with pytest.raises(SpecError, match=rf"treadle\.yaml:1: .*{words}"):
        settings_of(tmp_path, tls)


@pytest.mark.parametrize(
    ("files", "words"),
    [
        (None, "Cannot read .*tls.crt: No such file"),
        ({"cert": b""}, "tls.crt holds no PEM certificate"),
        ({"cert": FIRST.certificate.public_bytes(serialization.Encoding.DER)}, "Convert DER"),
        ({"cert": FIRST.cert + CA.cert[:200]}, "cut short"),
        ({"cert": CA.cert + FIRST.cert}, "does not match"),
        ({"key": FIRST.cert}, "tls.key holds no PEM private key"),
        ({"key": FIRST.key_as(serialization.BestAvailableEncryption(b"x"))}, "is encrypted"),
        ({"key": issue("odd", CA, key=ec.generate_private_key(ec.SECP521R1())).key}, "P-384"),
        ({"ca": b"nothing"}, "ca.crt holds no PEM certificate"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named(tmp_path, files, words):
    settings = settings_of(tmp_path, MUTUAL)
    if files:
        mount(tmp_path, **files)
    with pytest.raises(StartupError, match=words):
        Source(settings).look()
    assert [finding.level for finding in check_tls(settings)] == ["error"]


@pytest.mark.parametrize(
    ("tls", "days", "level", "words"),
    [
        (MUTUAL, 90, "ok", "89 days left. Clients need one too"),
        (MANUAL, 5, "warning", "4 days left"),
        (MANUAL, -1, "error", "has expired"),
        (f"{{manual: {{{FILES}, ca_file: a}}}}", 90, "warning", "without require_client_cert"),
        (f"{{enabled: false, manual: {{{FILES}}}}}", 90, "warning", "as enabled is false"),
        ("{mode: self-signed}", 90, "ok", "The next start makes"),
    ],
)
def test_the_doctor_looks_at_the_certificate(tmp_path, tls, days, level, words):
    issued = issue("a", CA, days=days)
    mount(tmp_path, issued.cert, issued.key)
    finding = next(check_tls(settings_of(tmp_path, tls)))
    assert finding.level == level and words in finding.message
    assert not (tmp_path / ".treadle").exists()


def test_a_self_signed_certificate_is_kept_until_it_is_due_or_its_settings_change(tmp_path):
    (tmp_path / ".treadle").mkdir()
    source = Source(settings := settings_of(tmp_path, "{mode: self-signed}"))
    first = source.look()
    assert first.names == ("localhost", "127.0.0.1", "::1")
    assert {stat.S_IMODE(f.stat().st_mode) for f in source.files.key.parent.iterdir()} == {0o600}
    assert Source(settings).look().chain == first.chain

    source.maker.make(time.time() - 330 * 86400)
    assert source.look().expires_at < time.time() + 36 * 86400
    source.maker.make(time.time() - 340 * 86400)
    assert source.look().expires_at > time.time() + 364 * 86400
    source.files.key.write_text("damaged")
    assert source.look().key.startswith(b"-----BEGIN PRIVATE KEY")
    renamed = settings_of(tmp_path, "{self_signed: {hostnames: [agents.test]}}")
    assert Source(renamed).look().names == ("agents.test",)


def test_tools_can_neither_read_the_key_nor_change_whom_the_server_trusts(tmp_path):
    mount(tmp_path)
    (tmp_path / "treadle.yaml").write_text(
        f"server: {{tls: {MUTUAL}, auth: {{jwt: "
        f"{{issuer: a, audience: b, jwks_file: {tmp_path}/certs/jwks.json}}}}}}"
    )
    settings = load_settings(tmp_path, environ={})
    folder = Folder(guard := Guard(lambda: settings), "certs", writable=True)
    mount(tmp_path)

    assert folder.read("tls.crt", 10_000) == FIRST.cert
    for path in ("tls.key", "..data/tls.key", os.path.realpath(tmp_path / "certs/tls.key")):
        with pytest.raises(ToolError, match="private to the server"):
            folder.read(path, 10_000)
    for path in ("ca.crt", "tls.crt", "jwks.json"):
        with pytest.raises(ToolError):
            folder.write(path, b"mine", "overwrite")
    folder.write("notes.txt", b"mine", "overwrite")
    assert not guard.lets_code_write(tmp_path / "certs")


async def test_a_client_refuses_files_that_could_never_work(tmp_path):
    pair, other = FIRST.save(tmp_path, "a"), CA.save(tmp_path, "b")
    for tls, words in [
        (Tls(ca_file=tmp_path / "none"), "Cannot read"),
        (Tls(ca_file=pair["key_file"]), "holds no PEM certificate"),
        (Tls(cert_file=pair["cert_file"]), "Give both"),
        (Tls(cert_file=pair["cert_file"], key_file=other["key_file"]), "its own key"),
    ]:
        with pytest.raises(ValueError, match=words):
            Client(f"unix:{tmp_path}/none", tls=tls)
    assert Tls.from_variables({"TREADLE_TLS": "true"}) == Tls()
    assert Tls.from_variables({"TREADLE_TLS": "0", "TREADLE_TLS_CA_FILE": "a"}) is False
    with pytest.raises(ValueError, match="true or false"):
        Tls.from_variables({"TREADLE_TLS": "maybe"})


@pytest.mark.slow
async def test_commands_reach_a_self_signed_server(tmp_path, model):
    cert = tmp_path / "data/tls/cert.pem"
    async with server_with(tmp_path, model, "{mode: self-signed}", ca_file=cert) as server:
        assert str(cert) in server.log
        await client_of(server)("agents")
        bare = Treadle(server.env | {"TREADLE_TLS_CA_FILE": "", "TREADLE_SERVER": server.address})
        assert "speaks TLS" in (await bare("agents", status=1)).err
        assert "self-signed" in (await bare("agents", "--tls", status=1)).err
        await bare("--tls-ca-file", str(cert), "agents", "list", "--tls-server-name", "localhost")
        assert "--tls-ca-file" in (await bare("--help")).out
        assert "--tls" not in (await bare("whoami", "--help")).out

        before = cert.read_bytes()
        await server.restart()
        renew = server.client.loom.RenewCertificate
        assert (await renew(tls_pb2.RenewCertificateRequest())).success
        assert cert.read_bytes() == before
        assert (await renew(tls_pb2.RenewCertificateRequest(force=True))).success
        assert cert.read_bytes() != before
        assert Visitor(server.url, cert).visit() and Visitor(server.address, cert).visit()
        renewal = (await server.client.loom.GetTLSStatus(STATUS)).renewal
        assert renewal.enabled and renewal.next_renewal_at > time.time() + 330 * 86400


@pytest.mark.slow
async def test_a_bad_file_stops_the_start_and_an_expired_one_warns(tmp_path, model):
    server = server_with(tmp_path, model, MANUAL)
    with pytest.raises(ServerExited, match=r"Error: Cannot read .*tls\.crt"):
        await server.start()
    old, ca = issue("old", CA, days=-1), CA.save(tmp_path, "ca")["cert_file"]
    mount(server.root, old.cert + old.key, old.cert + old.key)
    async with server:
        assert server.log.count("certificate has expired") == 1
        assert "Renew it" in await refusal(server.address, Tls(ca_file=ca))

        wide = issue("wide", CA, key=ec.generate_private_key(ec.SECP384R1()))
        mount(server.root, wide.cert, wide.key)
        await eventually(lambda: Visitor(server.url, ca).visit() == "wide")
        async with Client(server.address, tls=Tls(ca_file=ca)) as client:
            await client.connect()


@pytest.mark.slow
async def test_plain_servers_ignore_the_variables_and_load_no_cryptography(
    tmp_path, serve, monkeypatch
):
    monkeypatch.setenv("TREADLE_TLS_CA_FILE", str(tmp_path / "none"))
    server = await serve(one_agent(), env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert not (await server.client.loom.GetTLSStatus(STATUS)).enabled
    with pytest.raises(grpc.aio.AioRpcError, match="FAILED_PRECONDITION"):
        await server.client.loom.RenewCertificate(tls_pb2.RenewCertificateRequest())
    assert "does not seem to speak TLS" in await refusal(server.address, True)
    assert " cryptography\n" not in server.log and " jwt\n" not in server.log

    settings_of(server.root, MANUAL)
    for name in ("TREADLE_DB_KEY", "OPENAI_BASE_URL", "TREADLE_LLM_PROVIDER"):
        monkeypatch.setenv(name, server.env[name])
    async with treadle.embed(server.root) as client:
        assert not (await client.loom.GetTLSStatus(STATUS)).enabled


@pytest.mark.slow
@pytest.mark.parametrize("protection", ["tls", "keys"])
async def test_a_chat_serves_a_protected_project_on_no_port(tmp_path, model, protection):
    project = server_with(tmp_path, model, MUTUAL if protection == "tls" else "{}")
    ports = {"TREADLE_PORT": "0", "TREADLE_HTTP_PORT": "0"}
    command = Treadle(project.env | ports, project.root)
    if protection == "keys":
        await command("keys", "create", "--dir", ".", "--user", "ada")
    model.otherwise = "Hello."

    result = await command("chat", "--serve", "-m", "Hi")

    assert result.out == "Hello.\n" and "no port is opened" in result.err
    assert not os.path.exists(result.err.partition("--server unix:")[2].partition(".\n")[0])
