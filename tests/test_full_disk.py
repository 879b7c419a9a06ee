"""Writes that really fail: the server's files may not grow, its log among them."""

import resource
from contextlib import contextmanager

import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from shop_support import open_shop
from support import journal, refused, weave
from turn_support import asked, assert_valid, cancel, decide, ended, get, read_until, start, watch

from treadle.testing import Reply, call, eventually

pytestmark = [
    pytest.mark.sqlite_only,
    pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux's prlimit"),
]
NO_WRITE = "Cannot write to the store"


@contextmanager
def no_room(server):
    limits = resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (0, limits[1]))
    yield
    resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, limits)


async def health_turns(server, status):
    async def has_turned():
        stub = health_pb2_grpc.HealthStub(server.client.channel)
        reply = await stub.Check(health_pb2.HealthCheckRequest())
        return reply.ServingStatus.Name(reply.status) == status

    await eventually(has_turned)


async def test_a_full_disk_fails_turns_and_the_server_recovers_once_there_is_room(tmp_path):
    async with open_shop(tmp_path) as shop:
        kept = await weave(shop, "Before", session_id="s", key="before")
        waiting, unwanted = await start(shop, "refund:a"), await start(shop, "refund:b")
        approval = await asked(shop, waiting.id)
        await asked(shop, unwanted.id)
        shop.model.will(Reply("Paying now.", [call("pay", {"job": "a"})], hold=shop.hold))
        running = await start(shop, "Pay", session_id="s")
        await read_until(watch(shop, running.id), "text_delta")

        with no_room(shop):
            shop.hold.set()
            error = (await ended(shop, running.id)).error
            assert (error.cause, error.retryable) == ("store_failed", True)
            assert NO_WRITE in error.message and "room on its disk" in error.advice
            await health_turns(shop, "NOT_SERVING")
            for session in ("s", "new"):
                with refused("UNAVAILABLE", NO_WRITE):
                    await start(shop, "Meanwhile", session_id=session, idempotency_key="refused")
            with refused("UNAVAILABLE", NO_WRITE):
                await decide(shop, approval, "approved")
            with refused("UNAVAILABLE", NO_WRITE):
                await cancel(shop, unwanted.id)
            assert (await weave(shop, "Before", session_id="s", key="before")).text == kept.text

        await health_turns(shop, "SERVING")
        assert (await weave(shop, "Again", session_id="s", key="refused")).text == "You said Again"
        await decide(shop, approval, "approved")
        assert (await ended(shop, waiting.id)).answer == "refund did a"
        await weave(shop, "Again", session_id=unwanted.session_id)
        assert (await get(shop, unwanted.id)).error.code == "CANCELLED"
        assert (await get(shop, running.id)).error == error
        assert shop.effects == {"refund:a": 1} and "takes writes again" in shop.log
        for session in ("s", unwanted.session_id):
            assert_valid(await journal(shop, session))
