"""Loom's RPCs for topics, and for messages to agents."""

import asyncio
import secrets
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from functools import partial

from google.protobuf import json_format

from treadle._proto.loom.v1 import messaging_pb2 as pb
from treadle.api.access.agents import agent_for
from treadle.api.rpcs.calls import Call, fitted, require_not_negative
from treadle.api.rpcs.questions import checked, require_usable, traceparent_of
from treadle.core.entries import Question
from treadle.core.errors import Code, TreadleError
from treadle.core.records import SessionKey, digest_of, turn_id
from treadle.runtime.engine import Engine
from treadle.runtime.turn import Turn
from treadle.store.messaging.topics import Published
from treadle.teams.messaging.bounds import (
    MESSAGE_BYTES,
    pattern_in,
    require_metadata,
    require_name,
    require_size,
)
from treadle.teams.messaging.bus import Subscription, matches
from treadle.teams.messaging.headings import headed, with_details
from treadle.teams.messaging.keeper import MessagingKeeper

_WAIT_SECONDS = 30
_FORM_BYTES = 4_000


class MessagingRpcs:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._keeper = engine, engine.knowledge.keeper(MessagingKeeper)

    async def Publish(self, request: pb.PublishRequest, call: Call) -> pb.PublishResponse:
        message, form = request.message, pb.MessagePayload()
        require_usable(call.idempotency_key, ttl_seconds=message.ttl_seconds)
        if message.topic not in ("", request.topic):
            call.warn("message.topic has no effect: topic counts")
        if message.timestamp:
            call.warn("message.timestamp has no effect: the server sets it")
        form.CopyFrom(message.payload)
        form.ClearField("value")
        require_size("What describes the payload", form.ByteSize(), _FORM_BYTES)
        key = call.idempotency_key.encode() or secrets.token_bytes()
        stored, readers = await self._keeper.bus.publish(
            call.owner,
            Published(
                require_name("message.id", message.id or f"msg_{digest_of(key)[:32]}"),
                request.topic,
                require_name("message.from_agent", message.from_agent),
                time.time(),
                message.payload.value,
                dict(message.metadata),
                message.ttl_seconds,
                json_format.MessageToDict(form),
            ),
            call.caller.agents,
        )
        return pb.PublishResponse(
            message_id=stored.id, subscriber_count=readers, published_at=int(stored.at * 1000)
        )

    async def Subscribe(
        self, request: pb.SubscribeRequest, call: Call
    ) -> AsyncGenerator[pb.BusMessage, None]:
        bus, wanted = self._keeper.bus, request.filter
        require_not_negative(min_size=wanted.min_size, max_size=wanted.max_size)
        require_size("filter", wanted.ByteSize(), 4 * _FORM_BYTES)
        if request.buffer_size:
            call.warn("buffer_size has no effect: a slow reader reads on from the store")
        reader = Subscription(
            require_name("agent_id", request.agent_id),
            require_name("topic_pattern", request.topic_pattern),
            partial(_passes, wanted),
            await self._cursor(call),
        )
        with bus.subscribed(call.owner, reader):
            await call.begin([("subscription-id", reader.id)])  # nothing is missed from here on
            async with aclosing(bus.follow(call.owner, reader)) as messages:
                async for message in messages:
                    yield _bus_message(message)

    async def Unsubscribe(
        self, request: pb.UnsubscribeRequest, call: Call
    ) -> pb.UnsubscribeResponse:
        agent, which, bus = request.agent_id, request.subscription_id, self._keeper.bus
        if not (agent or which):
            raise TreadleError(Code.INVALID_ARGUMENT, "Give subscription_id, agent_id or both.")
        if not bus.end(call.owner, agent, which):
            raise TreadleError(Code.NOT_FOUND, "There is no such subscription.")
        return pb.UnsubscribeResponse(success=True)

    async def ListTopics(self, request: pb.ListTopicsRequest, call: Call) -> pb.ListTopicsResponse:
        pattern = pattern_in("filter_pattern", request.filter_pattern)
        if request.include_inactive:
            call.warn("include_inactive has no effect: every topic that is kept is listed")
        topics = await self._keeper.bus.store.topics(call.owner)
        names = [each.name for each in topics if matches(pattern, each.name)]
        return pb.ListTopicsResponse(topics=names, total_count=len(names))

    async def GetTopicStats(self, request: pb.GetTopicStatsRequest, call: Call) -> pb.TopicStats:
        bus, name = self._keeper.bus, require_name("topic", request.topic)
        found = [each for each in await bus.store.topics(call.owner) if each.name == name]
        readers = sum(matches(each.pattern, name) for each in bus.subscriptions(call.owner))
        if not (found or readers):
            raise TreadleError(Code.NOT_FOUND, f'There is no topic "{name}".')
        counts = bus.presence.counts(call.owner, name)
        return pb.TopicStats(
            topic=name,
            total_published=found[0].published if found else 0,
            total_delivered=counts["sent"],
            total_dropped=counts["dropped"],
            active_subscribers=readers,
            created_at=int(found[0].created_at * 1000) if found else 0,
            last_publish_at=int(found[0].published_at * 1000) if found else 0,
        )

    async def SendAsync(self, request: pb.SendAsyncRequest, call: Call) -> pb.SendAsyncResponse:
        turn = await self._send(request, call)
        return pb.SendAsyncResponse(
            message_id=turn_id(turn.session.id, turn.number),
            queued=not (turn.progress.started or turn.progress.ended),
            timestamp=int(turn.progress.began_at * 1000),
        )

    async def SendAndReceive(
        self, request: pb.SendAndReceiveRequest, call: Call
    ) -> pb.SendAndReceiveResponse:
        require_not_negative(timeout_seconds=request.timeout_seconds)
        turn = await self._send(request, call)
        with suppress(TimeoutError):
            async with asyncio.timeout(request.timeout_seconds or _WAIT_SECONDS):
                await turn.wait()
        name = call.facts["turn_id"] = turn_id(turn.session.id, turn.number)
        reply = pb.SendAndReceiveResponse(
            request_id=name,
            metadata={"session_id": turn.session.id},
            timestamp=int(turn.progress.updated_at * 1000),
            timed_out=not turn.is_done,
        )
        if turn.is_done:
            turn.raise_if_failed()
            reply.response_id, reply.payload.value = name, fitted(turn.progress.answer).encode()
            reply.payload.metadata.size_bytes = len(reply.payload.value)
            reply.payload.metadata.content_type = "text/plain"
        return reply

    async def _cursor(self, call: Call) -> int:
        store = self._keeper.bus.store
        if not (after := str(call.metadata.get("after-message-id", ""))):
            return await store.last_seq(call.owner)
        if (seq := await store.seq_of(call.owner, after)) is None:
            message = "The message in after-message-id is not kept. Subscribe without it."
            raise TreadleError(Code.NOT_FOUND, message)
        return seq

    async def _send(
        self, request: pb.SendAsyncRequest | pb.SendAndReceiveRequest, call: Call
    ) -> Turn:
        """A turn that is the server's, in the one session of this sender with this agent."""
        sender = require_name("from_agent", request.from_agent)
        if "]" in sender:
            raise TreadleError(Code.INVALID_ARGUMENT, 'from_agent cannot have a "]" in it.')
        reference = await agent_for(self._engine, call, require_name("to_agent", request.to_agent))
        agent = self._engine.registry.find(reference).id
        if request.HasField("policy"):
            call.warn("policy has no effect: an agent pages through a message that is large")
        kind = request.message_type and require_name("message_type", request.message_type)
        text = with_details(_text_of(request.payload), kind, require_metadata(request.metadata))
        key = call.idempotency_key or secrets.token_hex(16)
        question = Question(headed(sender, text), key=key, traceparent=traceparent_of(call))
        inbox = SessionKey(call.owner, f"inbox_{digest_of(f'{agent} {sender}'.encode())[:20]}")
        session = await self._engine.sessions.store.or_successor(inbox)
        turn = await self._engine.runtime.submit(
            call.owner, session, agent, checked(question, "payload"), watched=False
        )
        await turn.require_stored()
        return turn


def _text_of(payload: pb.MessagePayload) -> str:
    require_size("payload.value", len(payload.value), MESSAGE_BYTES)
    with suppress(UnicodeDecodeError):
        if (text := payload.value.decode()).strip():
            return text
    message = "An agent reads text: put the message in payload.value, as UTF-8 and uncompressed."
    raise TreadleError(Code.INVALID_ARGUMENT, message)


def _passes(wanted: pb.SubscriptionFilter, message: Published) -> bool:
    size = len(message.value)
    return (
        (not wanted.from_agents or message.sender in wanted.from_agents)
        and wanted.min_size <= size <= (wanted.max_size or size)
        and all(message.metadata.get(key) == value for key, value in wanted.metadata.items())
    )


def _bus_message(message: Published) -> pb.BusMessage:
    payload = json_format.ParseDict(message.form, pb.MessagePayload())
    if not payload.HasField("reference"):
        payload.value = message.value
    return pb.BusMessage(
        id=message.id,
        topic=message.topic,
        from_agent=message.sender,
        payload=payload,
        metadata=message.metadata,
        timestamp=int(message.at * 1000),
        ttl_seconds=message.ttl_seconds,
    )
