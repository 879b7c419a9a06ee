"""Starting, watching, listing and cancelling turns, and their idempotency keys."""

import asyncio
import base64
from functools import partial
from pathlib import Path

import grpc
import pytest
import pytest_asyncio
from shop_support import open_shop
from support import agent_file, journal, refused, stream, weave
from turn_support import (
    PNG,
    asked,
    assert_valid,
    cancel,
    decide,
    ended,
    events_of,
    get,
    listing,
    of_kind,
    read_until,
    start,
    state,
    story,
    watch,
)

from treadle import app
from treadle._proto.loom.v1 import session_pb2
from treadle._proto.treadle.v1 import sessions_pb2, turns_pb2, turns_pb2_grpc
from treadle.core.entries import Question
from treadle.core.records import DEFAULT_OWNER
from treadle.spec.settings import load_settings
from treadle.testing import Failure, Reply, Server, call

pytestmark = pytest.mark.asyncio(loop_scope="module")
WAITING_TURNS, RUNNING_TURNS = 8, 12


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def shared_shop(tmp_path_factory):
    async with open_shop(
        tmp_path_factory.mktemp("shop"),
        server_heartbeat_seconds=0.2,
        limits_waiting_turns=WAITING_TURNS,
        limits_running_turns=RUNNING_TURNS,
    ) as shop:
        yield shop


@pytest_asyncio.fixture(loop_scope="module")
async def shop(shared_shop):
    shared_shop.hold = asyncio.Event()
    yield shared_shop
    shared_shop.hold.set()
    for turn in (await listing(shared_shop, only_open=True, all_users=True)).turns:
        await cancel(shared_shop, turn.id, user=turn.user)
    assert " at=[" not in shared_shop.log and not shared_shop.model.unused


async def test_one_key_is_one_turn_through_every_call(shop):
    async def streamed():
        return [event async for event in stream(shop, "pay:once", key="k1")][-1].partial_content

    *turns, woven, last_event = await asyncio.gather(
        *(start(shop, "pay:once", idempotency_key="k1") for _ in range(5)),
        weave(shop, "pay:once", key="k1"),
        streamed(),
    )

    assert {turn.id for turn in turns} == {f"{woven.session_id}/1"}
    assert woven.text == last_event == await streamed() == "pay did once"
    assert (await start(shop, "pay:once", idempotency_key="k1")).answer == "pay did once"
    assert shop.effects["pay:once"] == 1 and len(shop.requests_about("pay:once")) == 2


async def test_a_key_belongs_to_one_request_of_one_user(shop):
    mine = await start(shop, "hold", idempotency_key="k2")

    for _ in ("while it runs", "once it has ended"):
        for change in ({"session_id": "x"}, {"images": [PNG]}, {"context": {"a": "b"}}):
            with refused("ALREADY_EXISTS", "another request"):
                await start(shop, "hold", idempotency_key="k2", **change)
        shop.hold.set()
        await ended(shop, mine.id)
    for lookup in (get, cancel):
        for which in ({"idempotency_key": "k2"}, {"name": mine.id}):
            with refused("NOT_FOUND"):
                await lookup(shop, user="ada", **which)
    assert (await start(shop, "other", idempotency_key="k2", user="ada")).id != mine.id


async def test_a_key_is_free_if_its_request_was_refused_or_its_session_deleted(shop):
    with refused("NOT_FOUND", "no agent"):
        await start(shop, "Hi", agent="nobody", idempotency_key="k3")
    first = await weave(shop, "Hi", key="k3")
    fork = sessions_pb2.ForkSessionRequest(session_id=first.session_id)
    await shop.client.sessions.ForkSession(fork)
    assert (await get(shop, idempotency_key="k3")).session_id == first.session_id

    deletion = session_pb2.DeleteSessionRequest(session_id=first.session_id)
    await shop.client.loom.DeleteSession(deletion)

    assert (await weave(shop, "Anew", key="k3")).text == "You said Anew"


async def test_closing_the_stream_ends_only_a_turn_without_a_key(shop):
    names = []
    for key in ("k4", ""):
        progress = stream(shop, "hold", key=key)
        names.append(dict(await progress.initial_metadata())["turn-id"])
        progress.cancel()

    assert state(await ended(shop, names[1])) == "cancelled"
    shop.hold.set()
    assert (await ended(shop, names[0])).answer == "You said hold"


async def test_watching_from_any_cursor_has_no_gap_and_no_repeat(shop):
    calls = [call("look", {"job": "a"}), call("refund", {"job": "b"})]
    shop.model.will(
        Reply("Let me look 🧵 first.", calls, hold=shop.hold, reasoning="It needs tools."),
        Failure(503),
        "All done.",
    )
    turn = await start(shop, "Go")
    watching = watch(shop, turn.id)
    live = await read_until(watching, "text_delta") + await read_until(watching, "heartbeat")
    rejoined = asyncio.ensure_future(events_of(shop, turn.id, live[-1].cursor))
    had = list(live)
    shop.hold.set()
    live += await read_until(watching, "tool_ended")
    await decide(shop, await asked(shop, turn.id), "approved")
    live += await read_until(watching, "ended")

    whole = story(live)
    assert [step[0] for step in whole if step[0] not in ("asked", "judged")] == (
        "started reply tool_started tool_ended decided tool_started tool_ended reply completed"
    ).split()
    assert "".join(event.text_delta for event in live) == "Let me look 🧵 first.All done."
    assert [e.reply.reasoning for e in live if e.HasField("reply")] == ["It needs tools.", ""]
    assert any(event.note.kind == "waiting" for event in live)
    assert story(had + await rejoined) == whole
    for count, event in enumerate(live[:-1], 1):
        rest = await events_of(shop, turn.id, event.cursor)
        assert story(live[:count] + rest) == whole and not any(each.text_reset for each in rest)


async def test_text_that_is_never_finished_is_taken_back(shop):
    turn = await start(shop, "hold")
    watching = watch(shop, turn.id)
    seen = await read_until(watching, "text_delta")

    cancelled = await cancel(shop, turn.id)

    assert (state(cancelled), cancelled.error.code) == ("cancelled", "CANCELLED")
    for rest in (
        await read_until(watching, "ended"),
        await events_of(shop, turn.id, seen[-1].cursor),
    ):
        assert rest[-2].text_reset and story(seen + rest)[-1] == ("cancelled", "")
    assert await cancel(shop, turn.id) == cancelled


async def test_many_watchers_see_the_same(shop):
    turn = await start(shop, "look:many hold")
    watchers = [watch(shop, turn.id) for _ in range(50)]
    starts = await asyncio.gather(*(read_until(each, "tool_ended") for each in watchers))
    watchers.pop().cancel()
    shop.hold.set()
    ends = await asyncio.gather(*(read_until(each, "ended") for each in watchers))

    whole = story(await events_of(shop, turn.id))
    assert [story(a + b) for a, b in zip(starts, ends, strict=False)] == [whole] * 49


async def test_a_message_on_a_busy_session_queues_is_rejected_or_interrupts(shop):
    running = await start(shop, "pay:slow-busy", session_id="busy")
    queued = await start(shop, "Queued", session_id="busy")
    await shop.has_run("pay:slow-busy")
    with refused("ABORTED", "busy"):
        await start(shop, "Rejected", session_id="busy", on_busy="ON_BUSY_REJECT")
    with refused("NOT_FOUND"):
        await start(shop, "Hi", session_id="busy", agent="nobody", on_busy="ON_BUSY_INTERRUPT")
    assert [state(await get(shop, each.id)) for each in (running, queued)] == ["running", "queued"]

    newest = await start(shop, "Instead", session_id="busy", on_busy="ON_BUSY_INTERRUPT")

    for each in (running, queued):
        assert "newer message" in (await get(shop, each.id)).error.message
    assert (await ended(shop, newest.id)).answer == "You said Instead"
    assert "cancelled: " in shop.requests_about("Instead")[0].texts[-2]
    await ended(shop, (await start(shop, "Idle", session_id="busy", on_busy="ON_BUSY_REJECT")).id)
    entries = await journal(shop, "busy")
    assert_valid(entries)
    assert len(of_kind(entries, "ended")) == 4


async def test_no_message_overtakes_one_whose_key_is_being_looked_up(shop, tmp_path):
    """Without gRPC, which may itself reorder calls that are sent at once."""
    (tmp_path / "agents").mkdir()
    (tmp_path / "agents/support.yaml").write_text(agent_file())
    texts = [f"message {number}" for number in range(6)]
    questions = [Question(text, key="" if n % 2 else text) for n, text in enumerate(texts)]

    with_own_store = Server(tmp_path, shop.model).env

    async with app.running(load_settings(tmp_path, environ=with_own_store)) as engine:
        submit = partial(engine.runtime.submit, DEFAULT_OWNER, "s", "", watched=False)
        for turn in await asyncio.gather(*map(submit, questions)):
            await turn.wait()

    assert shop.model.requests[-1].texts[::2] == texts


async def test_overload_is_refused_at_once_and_a_known_key_still_joins(shop):
    turns = [await start(shop, "hold", session_id="full") for _ in range(1 + WAITING_TURNS)]
    with refused("RESOURCE_EXHAUSTED", "limits.waiting_turns"):
        await start(shop, "One more", session_id="full")
    turns += [await start(shop, "hold") for _ in range(RUNNING_TURNS - len(turns))]

    for send in (start, weave):
        with refused("RESOURCE_EXHAUSTED", "limits.running_turns"):
            await send(shop, "One more")
    joined = await start(shop, "hold", idempotency_key=turns[-1].idempotency_key)
    assert joined.id == turns[-1].id
    await cancel(shop, joined.id)
    assert (await weave(shop, "Room again")).text == "You said Room again"


async def test_images_are_stored_and_stay_in_view(shop):
    gif = b"GIF89a" + bytes(20)
    turn = await start(shop, "What is this?", session_id="images", images=[PNG, gif])
    await ended(shop, turn.id)
    await weave(shop, "And now?", session_id="images")

    _, *parts = shop.requests_about("And now?")[0].messages[0]["content"]
    assert [part["image_url"]["url"] for part in parts] == [
        f"data:image/{kind};base64,{base64.b64encode(data).decode()}"
        for kind, data in (("png", PNG), ("gif", gif))
    ]
    stored = (await journal(shop, "images"))[0]["question"]["images"]
    assert [base64.b64decode(image["data"]) for image in stored] == [PNG, gif]


async def test_an_image_that_the_model_refuses_does_not_spoil_the_session(shop):
    def blind(request):
        return Failure(400, "no images") if "image_url" in str(request.body) else "Words only."

    shop.model.will(blind, blind, blind)
    turn = await start(shop, "", session_id="blind", images=[PNG])

    assert (await ended(shop, turn.id)).error.cause == "model_bad_request"
    assert (await weave(shop, "Then without", session_id="blind")).text == "Words only."


async def test_turns_are_listed_by_user_session_and_state_a_page_at_a_time(shop):
    async def listed(user="bo", **fields):
        page = await listing(shop, user=user, **fields)
        return [(turn.question[:4], state(turn)) for turn in page.turns], page.next_offset

    await weave(shop, "done" + " long" * 2000, session_id="a/b", user="bo")
    with refused("FAILED_PRECONDITION"):
        await weave(shop, "fail", session_id="a/b", user="bo", reset_context=True)
    await start(shop, "hold", session_id="c", user="bo")
    await start(shop, "next", session_id="c", user="bo")

    under_way, over = (
        [("next", "queued"), ("hold", "running")],
        [("fail", "failed"), ("done", "completed")],
    )
    assert await listed(limit=3) == ([*under_way, over[0]], 3)
    assert await listed(limit=3, offset=3) == (over[1:], 0)
    assert await listed(session_id="a/b") == (over, 0)
    assert await listed(only_open=True) == (under_way, 0)
    assert await listed("cy", only_open=True) == ([], 0)
    assert await listed("cy", only_open=True, all_users=True) == (under_way, 0)
    failed, short = (await listing(shop, user="bo", session_id="a/b")).turns
    whole = await get(shop, short.id, user="bo")
    assert len(short.question) <= 2000 < len(whole.question) and whole.model_calls == 1
    assert (failed.error.cause, failed.error.retryable) == ("model_auth", False)


async def test_bad_requests_say_what_is_wrong(shop):
    for phrase, fields in {
        "text is empty": {"text": " "},
        "256 bytes": {"idempotency_key": "k" * 257},
        "Image 2 is no PNG": {"images": [PNG, b"%PDF"]},
        "20 images": {"images": [PNG] * 21},
        "negative": {"timeout_seconds": -1},
        "on_busy": {"on_busy": 9},
    }.items():
        with refused("INVALID_ARGUMENT", phrase):
            await start(shop, **{"text": "Hi"} | fields)
    for name in ("", "bad", "bad/", "/1", "bad/-1", "bad/²", "bad/" + "9" * 30):
        with refused("INVALID_ARGUMENT", "Name a turn"):
            await get(shop, name)
    await weave(shop, "Hi", session_id="bad")
    for name in ("bad/0", "bad/2", "bad/99", "missing/1"):
        with refused("NOT_FOUND", "no turn"):
            await events_of(shop, name)
    for cursor in ("x", "99.0.0", "1.0.zz"):
        with refused("INVALID_ARGUMENT", "cursor"):
            await events_of(shop, "bad/1", cursor)


@pytest.mark.slow
@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="reads Linux's /proc")
async def test_watchers_that_never_read_cost_little_and_hold_up_nothing(tmp_path):
    def resident_megabytes():
        status = Path(f"/proc/{shop.process.pid}/status").read_text()
        return int(status.partition("VmRSS:")[2].split()[0]) / 1024

    source = "import treadle\n@treadle.tool\ndef dump(page: int):\n    return '-' * 250_000\n"
    async with open_shop(tmp_path) as shop:
        shop.write("tools/dump.py", source)
        tools = {"custom": [{"implementation": "tools/dump.py:dump"}]}
        await shop.save(
            "agents/dump.yaml", agent_file("dump", tools=tools, config={"max_tool_executions": 100})
        )
        pages = [
            Reply(calls=[call("dump", {"page": 8 * n + m}) for m in range(8)]) for n in range(10)
        ]
        shop.model.will(
            Reply("Wait.", [call("dump", {"page": -1})], hold=shop.hold), *pages, "Done."
        )
        turn = await start(shop, "Go", agent="dump")
        options = [("grpc.http2.bdp_probe", 0)]  # or this side would buffer in the server's place
        async with grpc.aio.insecure_channel(shop.address, options) as channel:
            stub, request = (
                turns_pb2_grpc.TurnServiceStub(channel),
                turns_pb2.WatchTurnRequest(id=turn.id),
            )
            idle = [stub.WatchTurn(request) for _ in range(50)]
            await asyncio.gather(*(each.initial_metadata() for each in idle))
            before = resident_megabytes()
            shop.hold.set()

            whole = await events_of(shop, turn.id)

            assert whole[-1].ended.answer == "Done." and whole[-1].ended.tool_calls == 81
            assert resident_megabytes() - before < 200  # each is owed 20 MB, so 1,000 in all
            assert story([event async for event in idle[0]]) == story(whole)


@pytest.mark.slow
@pytest.mark.timeout(120)
async def test_a_client_may_ping_every_ten_seconds_while_a_stream_is_silent(tmp_path):
    options = [("grpc.keepalive_time_ms", 10_000), ("grpc.http2.max_pings_without_data", 0)]
    async with (
        open_shop(tmp_path, server_heartbeat_seconds=55) as shop,  # by default, the fourth is fatal
        grpc.aio.insecure_channel(shop.address, options) as channel,
    ):
        turn = await start(shop, "refund:a")
        stub = turns_pb2_grpc.TurnServiceStub(channel)
        watching = stub.WatchTurn(turns_pb2.WatchTurnRequest(id=turn.id))

        await read_until(watching, "heartbeat")

        await decide(shop, await asked(shop, turn.id), "approved")
        assert (await read_until(watching, "ended"))[-1].ended.answer == "refund did a"
