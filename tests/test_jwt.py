"""JWTs, from an issuer of the tests' own."""

import asyncio
import base64
import hmac
import json
import time
from pathlib import Path

import grpc
import jwt
import pytest
from access_support import bearer
from aiohttp import web
from aiohttp.test_utils import TestServer
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from support import agent_file
from tls_support import PEM

from treadle._proto.loom.v1 import agent_pb2
from treadle._proto.treadle.v1 import access_pb2
from treadle.api.access.jwt import verifier
from treadle.api.access.jwt.key_set import OUTAGE_SECONDS, PAUSE_SECONDS, KeySet
from treadle.api.access.jwt.keys import KeysError, from_jwks
from treadle.api.access.jwt.sources import fetch
from treadle.api.access.jwts import jwts_for
from treadle.core.errors import Code, StartupError, TreadleError
from treadle.doctor.access import check_authentication
from treadle.spec.auth import AuthSpec
from treadle.spec.jwt import JwtSpec
from treadle.spec.problems import SpecError
from treadle.spec.settings import load_settings
from treadle.testing import eventually

SECRET, WHO = "s" * 64, {"issuer": "https://id.test", "audience": "treadle"}
RSA = rsa.generate_private_key(65537, 2048)
EC, STRANGER = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
RSA_PEM = RSA.public_key().public_bytes(PEM, serialization.PublicFormat.SubjectPublicKeyInfo)


def algorithm_of(key):
    return "HS256" if isinstance(key, str) else "RS256" if key is RSA else "ES256"


def jwk(key, kid, **more):
    public = jwt.get_algorithm_by_name(algorithm_of(key)).to_jwk(key.public_key(), as_dict=True)
    return public | {"kid": kid} | more


def token(key=SECRET, header=None, algorithm=None, **claims):
    usual = {"iss": WHO["issuer"], "aud": "treadle", "sub": "ada", "exp": time.time() + 600}
    claims = {name: value for name, value in (usual | claims).items() if value is not None}
    return jwt.api_jws.encode(
        json.dumps(claims).encode(), key, algorithm or algorithm_of(key), header
    )


def by_hand(header, secret=None):
    """What PyJWT refuses to sign."""

    def encoded(data):
        return base64.urlsafe_b64encode(data).decode().rstrip("=")

    start = f"{encoded(header.encode())}.{token().split('.')[1]}"
    return f"{start}.{encoded(hmac.digest(secret, start.encode(), 'sha256')) if secret else ''}"


def checker(**keys):
    return jwts_for(AuthSpec(jwt=JwtSpec(**WHO, **keys)), Path())


def settings_of(root, auth):
    (root / "treadle.yaml").write_text(json.dumps({"server": {"auth": auth}}))
    return load_settings(root, environ={})


async def refusal(jwts, text, code=Code.UNAUTHENTICATED):
    with pytest.raises(TreadleError) as raised:
        await jwts.verify(text)
    assert raised.value.code is code
    return raised.value.message


@pytest.fixture
async def issuer():
    async def answer(request):
        issuer.asked += 1
        await issuer.is_awake.wait()
        return issuer.reply() if issuer.reply else web.json_response({"keys": issuer.keys})

    app = web.Application()
    app.router.add_get("/keys", answer)
    async with TestServer(app, host="127.0.0.1") as issuer:
        issuer.keys, issuer.asked, issuer.reply = [jwk(RSA, "r"), jwk(EC, "e")], 0, None
        issuer.url, issuer.is_awake = str(issuer.make_url("/keys")), asyncio.Event()
        issuer.is_awake.set()
        yield issuer
        issuer.is_awake.set()


@pytest.mark.slow
async def test_a_server_admits_good_tokens_and_says_what_is_wrong_with_others(serve, issuer):
    keys = {"secret": SECRET, "jwks_url": issuer.url, "role_claim": "treadle.roles"}
    server = await serve(
        {
            "treadle.yaml": json.dumps({"server": {"auth": {"jwt": WHO | keys}}}),
            "agents/a.yaml": agent_file("a"),
        }
    )

    async def who(text):
        request = access_pb2.GetCallerRequest()
        return await server.client.access.GetCaller(request, metadata=bearer(text))

    now = time.time()
    good = [
        *(token(), token(RSA, {"kid": "r"}), token(EC, {"kid": "e"}), token(EC)),
        *(
            token(exp=now - 20),
            token(nbf=now + 20),
            token(aud=["b", "treadle"]),
            token(exp=10**400),
        ),
        token(role="operator", roles=["operator"]),
    ]
    callers = await asyncio.gather(*map(who, good))
    assert {(c.user, c.role, c.via) for c in callers} == {("ada", access_role("CALLER"), "jwt")}
    assert issuer.asked == 1
    operator = token(treadle={"roles": ["staff", "operator", "caller"]})
    assert (await who(operator)).role == access_role("OPERATOR")
    made = await server.client.access.CreateKey(
        access_pb2.CreateKeyRequest(user="bob"), metadata=bearer(operator)
    )
    assert (await who(made.token)).user == "bob"

    own_key = {"jwk": jwk(STRANGER, "x"), "jku": issuer.url}
    bad = {
        token(exp=now - 90): "has expired",
        token(nbf=now + 90): "not valid yet",
        token(iss="https://id"): "not from the issuer",
        token(aud="other"): "not for the audience",
        **{token(**{c: None}): f'lacks the claim "{c}"' for c in ("exp", "iss", "aud", "sub")},
        **{token(sub=name): "not printable" for name in ("", "a\nb", "a" * 257, 7, "\ud800")},
        **{token(exp=odd): "well-formed" for odd in ("soon", [], float("inf"), float("nan"))},
        token("t" * 64): "signature",
        token(STRANGER, {"kid": "e"}): "signature",
        token(STRANGER, own_key): "signature",
        token(EC, {"kid": "r"}): "does not list",
        token(algorithm="HS512"): "not signed with HS256 or RS256 or ES256",
        token(RSA, algorithm="PS256"): "not signed with",
        by_hand('{"alg": "none"}'): "not signed with",
        by_hand('{"alg": ["HS256"]}'): "not signed with",
        by_hand('{"alg": "HS256", "kid": "r"}', RSA_PEM): "signature",
        by_hand('{"alg": "RS256", "kid": {}}'): "well-formed",
        by_hand("[" * 3000): "well-formed",
        "x.y.z": "well-formed",
    }
    for text, words in bad.items():
        with pytest.raises(grpc.aio.AioRpcError) as raised:
            await who(text)
        assert raised.value.code().name == "UNAUTHENTICATED", words
        assert words in raised.value.details() and text[-20:] not in raised.value.details()
    with pytest.raises(grpc.aio.AioRpcError, match="needs a token"):
        await server.client.loom.ListAgents(agent_pb2.ListAgentsRequest())
    assert not any(each in server.log for each in ("Traceback", SECRET, "eyJ"))


def access_role(name):
    return access_pb2.Key(role=f"ROLE_{name}").role


async def test_claims_give_no_more_than_they_say():
    plain = checker(secret=SECRET)
    assert (await plain.verify(token(role="operator"))).role == "caller"
    claim = "https://id.test/role"
    jwts = checker(secret=SECRET, user_claim="email", role_claim=claim, agents_claim="agents")

    def holding(agents, role=None):
        return token(email="ada@id.test", agents=agents, **{claim: role})

    caller = await jwts.verify(holding(["a", "b"], "approver"))
    assert (caller.user, caller.role, caller.agents) == ("ada@id.test", "approver", ("a", "b"))
    assert (await jwts.verify(holding("a", "authenticated"))).role == "caller"
    assert (await jwts.verify(holding("*", {"operator": False}))).role == "caller"
    assert (await jwts.verify(holding(["*"], "operator"))).agents == ()
    for agents in (None, [], "", [""], {}, {"a": 1}, 0, True, ["a", 1], [["a"]]):
        assert "allows no agent" in await refusal(jwts, holding(agents))
    assert "cannot be kept to some" in await refusal(jwts, holding(["a"], "operator"))


async def test_the_key_set_follows_rotations_and_outlasts_an_outage(issuer):
    now = [0.0]
    keys = KeySet("issuer", lambda: fetch(issuer.url), 300, lambda: now[0])
    jwts = verifier.Jwts(JwtSpec(**WHO, jwks_url=issuer.url), keys)
    old, new = token(RSA, {"kid": "r"}), token(STRANGER, {"kid": "new"})
    leaving, *staying = (asyncio.create_task(jwts.verify(old)) for _ in range(20))
    await asyncio.sleep(0)
    leaving.cancel()
    await asyncio.gather(*staying)
    assert issuer.asked == 1

    for number in range(20):
        now[0] += 0.1
        assert "does not list" in await refusal(jwts, token(EC, {"kid": str(number)}))
    assert issuer.asked == 2
    issuer.keys, now[0] = [jwk(STRANGER, "new")], now[0] + PAUSE_SECONDS
    await jwts.verify(new)
    assert "does not list" in await refusal(jwts, old)  # although it had been remembered

    issuer.reply, now[0] = lambda: web.Response(status=503), now[0] + OUTAGE_SECONDS - 1
    await jwts.verify(new)
    await refusal(jwts, old, Code.UNAVAILABLE)
    now[0] += 1
    await refusal(jwts, new, Code.UNAVAILABLE)
    assert issuer.asked == 4
    issuer.reply, now[0] = None, now[0] + PAUSE_SECONDS
    await jwts.verify(new)

    issuer.is_awake.clear()
    now[0] += 301
    await jwts.verify(new)  # without waiting for the refresh that it starts
    await eventually(lambda: issuer.asked == 6)
    await jwts.aclose()


async def test_a_remembered_token_is_not_verified_again_until_it_expires(monkeypatch):
    jwts, decoded, decode = checker(secret=SECRET), [], jwt.decode
    monkeypatch.setattr(jwt, "decode", lambda *a, **k: decoded.append(a[0]) or decode(*a, **k))
    monkeypatch.setattr(verifier, "MAX_REMEMBERED", 2)
    a, b, c = (token(sub=name) for name in "abc")
    for text in (a, a, b, c, c, a):
        await jwts.verify(text)
    assert decoded == [a, b, c, a]
    later = time.time() + 700
    monkeypatch.setattr(time, "time", lambda: later)
    await jwts.verify(a)  # PyJWT has a clock of its own
    assert decoded == [a, b, c, a, a]


@pytest.mark.parametrize(
    ("reply", "words"),
    [
        (lambda: web.Response(status=302, headers={"location": "/keys"}), "HTTP 302"),
        (lambda: web.Response(text="<html>"), "not a JWKS"),
        (lambda: web.Response(text="[" * 100_000), "not a JWKS"),
        (lambda: web.Response(body=b" " * 1_100_000), "larger than"),
        (None, "does not answer"),
    ],
)
async def test_fetching_is_bounded(issuer, reply, words):
    issuer.reply = reply
    if not reply:
        issuer.is_awake.clear()
    with pytest.raises(KeysError, match=words):
        await fetch(issuer.url, 5 if reply else 0.05)


def test_only_strong_public_signing_keys_count():
    weak = rsa.generate_private_key(65537, 1024).public_key()
    entries = [
        *(jwk(RSA, "enc", use="enc"), jwk(RSA, "ps", alg="PS256"), jwk(EC, "ops", key_ops=7)),
        *({"kty": "oct", "k": "c2VjcmV0"}, {"kty": "RSA", "n": 1, "e": []}, {"kty": "EC"}, None),
        jwt.algorithms.RSAAlgorithm.to_jwk(weak, as_dict=True),
        jwk(EC, "good"),
    ]
    assert [key.id for key in from_jwks(json.dumps({"keys": entries}).encode())] == ["good"]


async def test_keys_come_from_files_too(tmp_path):
    (pem := tmp_path / "key.pem").write_bytes(RSA_PEM.replace(b"\n", b"\r\n"))
    (jwks := tmp_path / "keys.json").write_text(json.dumps({"keys": [jwk(EC, "e")]}))
    from_pem, from_set = checker(public_key_file=str(pem)), checker(jwks_file=str(jwks))

    await from_pem.verify(token(RSA, {"kid": "any"}))
    assert "not signed with RS256" in await refusal(from_pem, by_hand('{"alg":"HS256"}', RSA_PEM))
    await from_set.verify(token(EC, {"kid": "e"}))
    jwks.write_text(json.dumps({"keys": [jwk(RSA, "r")]}))
    await from_set.verify(token(RSA, {"kid": "r"}))
    for keys, words in [
        ({"jwks_file": str(pem)}, "not a JWKS"),
        ({"public_key_file": str(jwks)}, "no PEM public key"),
        ({"jwks_file": str(tmp_path / "none")}, "No such file"),
        ({"secret": RSA_PEM.decode()}, "is a public key"),
    ]:
        with pytest.raises(StartupError, match=words):
            checker(**keys)


@pytest.mark.parametrize(
    ("auth", "words"),
    [
        ({"jwt": WHO | {"secret": "hunter2"}}, "at least 32 bytes"),
        ({"jwt": WHO}, "needs secret, jwks_url"),
        ({"jwt": {"secret": SECRET, "issuer": "a"}}, 'audience" is missing'),
        ({"jwt": WHO | {"jwks_url": "http://id.test/keys"}}, "https"),
        ({"jwt": WHO | {"jwks_url": "https://id.test", "jwks_file": "/a"}}, "only one of"),
        ({"jwt": WHO | {"secret": SECRET, "role_claim": "user_metadata.role"}}, "users edit"),
        ({"supabase": {"project_ref": "abc", "jwt_secret": "hunter2"}}, "at least 32 bytes"),
        ({"supabase": {"jwt_secret": SECRET}}, "needs supabase.project_ref"),
        ({"enabled": True, "provider": "supabase"}, "needs supabase.project_ref"),
        ({"provider": "jwt"}, "no jwt block"),
        ({"jwt": WHO | {"secret": SECRET}, "supabase": {"project_ref": "abc"}}, "has both"),
    ],
)
def test_unsafe_settings_are_refused(tmp_path, auth, words):
    with pytest.raises(SpecError, match=words) as raised:
        settings_of(tmp_path, auth)
    assert "hunter2" not in str(raised.value) and SECRET not in str(raised.value)


async def test_looms_supabase_block(tmp_path):
    block = {"provider": "supabase", "supabase": {"project_ref": "abc", "jwt_secret": SECRET}}
    auth, root = settings_of(tmp_path, block).spec.server.auth, "https://abc.supabase.co/auth/v1"
    assert (auth.trusted.issuer, auth.trusted.jwks_url) == (root, f"{root}/.well-known/jwks.json")

    local = {"enabled": True, "supabase": {"issuer": WHO["issuer"], "jwt_secret": SECRET}}
    jwts = jwts_for(settings_of(tmp_path, local).spec.server.auth, tmp_path)
    assert (await jwts.verify(token(aud="authenticated", role="authenticated"))).role == "caller"

    off = settings_of(tmp_path, block | {"enabled": False})
    assert jwts_for(off.spec.server.auth, tmp_path) is None
    assert "as enabled is false" in next(check_authentication(off)).message


async def test_the_doctor_asks_the_issuer(tmp_path, issuer):
    settings = settings_of(tmp_path, {"jwt": WHO | {"jwks_url": f"{issuer.url}?key=private"}})
    (sound,) = await asyncio.to_thread(list, check_authentication(settings))
    issuer.reply = lambda: web.Response(status=404)
    (broken,) = await asyncio.to_thread(list, check_authentication(settings))
    assert (sound.level, broken.level) == ("ok", "error")
    assert broken.message == f"{issuer.url} answers with HTTP 404."
