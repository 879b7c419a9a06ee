"""The RPCs that look into, and change, what a session's model sees."""

from collections import deque
from collections.abc import AsyncGenerator, Iterator
from functools import partial

from treadle._proto.treadle.v1 import sessions_pb2 as pb
from treadle.api.access.agents import agent_for
from treadle.api.rpcs.calls import PIECE_BYTES, Call, require_not_negative
from treadle.context import tokens
from treadle.context.conversation import Conversation
from treadle.context.frame import Frame, load_frame
from treadle.core.entries import Entry, Reply
from treadle.core.errors import Code, TreadleError
from treadle.core.tasks import in_daemon_thread
from treadle.providers.wires.chat import request_body
from treadle.runtime.engine import Engine
from treadle.runtime.managing.inspection import View

_DEFAULT_HITS, _MAX_HITS = 20, 200
_MOST_SIZES = 200


class ContextRpcs:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._sessions, self._inspection = engine, engine.sessions, engine.inspection

    async def SearchSessions(
        self, request: pb.SearchSessionsRequest, call: Call
    ) -> pb.SearchSessionsResponse:
        require_not_negative(limit=request.limit)
        if not request.query.strip():
            raise TreadleError(Code.INVALID_ARGUMENT, "query is empty. Put keywords in it.")
        only = (
            await self._sessions.get(call.session(request.session_id))
            if request.session_id
            else None
        )
        limit = min(request.limit or _DEFAULT_HITS, _MAX_HITS)
        engine, ranker = self._engine, None
        if request.rerank_agent:
            agent = await agent_for(engine, call, request.rerank_agent)
            ranker = engine.visits.visit(call.owner, agent)
        find = partial(engine.knowledge.search.find, ranker=ranker)
        hits = await self._sessions.store.index.search(
            call.owner, only.number if only else None, request.query, limit, find
        )
        return pb.SearchSessionsResponse(
            hits=[
                pb.SearchHit(
                    session_id=hit.session_id,
                    message=hit.seq,
                    speaker=hit.speaker,
                    at=hit.at,
                    passage=hit.passage,
                )
                for hit in hits
            ]
        )

    async def GetContext(
        self, request: pb.GetContextRequest, call: Call
    ) -> AsyncGenerator[pb.GetContextResponse, None]:
        view = await self._inspection.view(call.session(request.session_id), request.at)
        yield pb.GetContextResponse(report=await in_daemon_thread(lambda: _report(view)))
        sent = view.frame.request(view.conversation.l2, view.conversation.messages(), watched=False)
        body = request_body(sent)
        for start in range(0, len(body), PIECE_BYTES):
            yield pb.GetContextResponse(request=body[start : start + PIECE_BYTES])

    async def ListContextSizes(
        self, request: pb.ListContextSizesRequest, call: Call
    ) -> pb.ListContextSizesResponse:
        record = await self._sessions.get(call.session(request.session_id))
        store, replies = self._sessions.store, deque[tuple[Entry, Reply]](maxlen=_MOST_SIZES)
        async for entry in store.entries(record, messages=True):
            if isinstance(entry.body, Reply) and entry.body.frame:
                replies.append((entry, entry.body))
        conversation, frames, reports = Conversation(), dict[str, Frame](), []
        for reply, sent in replies:
            async for entry in store.entries(record, conversation.last_seq + 1, sent.seen):
                conversation.apply(entry)
            if sent.frame not in frames:
                frames[sent.frame] = await load_frame(sent.frame, self._inspection.blob)
            view = View(conversation, frames[sent.frame], reply)
            reports.append(await in_daemon_thread(partial(_sizes, view)))
        return pb.ListContextSizesResponse(reports=reports)

    async def PinMessage(self, request: pb.PinMessageRequest, call: Call) -> pb.PinMessageResponse:
        key = call.session(request.session_id)
        return pb.PinMessageResponse(
            pinned=await self._inspection.pin(key, request.message, is_pinned=not request.unpin)
        )

    async def CompactSession(
        self, request: pb.CompactSessionRequest, call: Call
    ) -> pb.CompactSessionResponse:
        await agent_for(self._engine, call, "", request.session_id)  # whose model it pays
        done = await self._inspection.compact(call.session(request.session_id), request.keep_turns)
        return pb.CompactSessionResponse(
            folded_messages=done.messages,
            tokens_before=done.tokens_before,
            tokens_after=done.tokens_after,
            summary_version=done.version,
        )

    async def ForkSession(
        self, request: pb.ForkSessionRequest, call: Call
    ) -> pb.ForkSessionResponse:
        new_id = request.new_session_id and call.session(request.new_session_id).id
        fork = await self._inspection.fork(call.session(request.session_id), request.at, new_id)
        return pb.ForkSessionResponse(session_id=fork.id, messages=fork.messages)


def _report(view: View) -> pb.ContextReport:
    report = _sizes(view)
    report.out_of_view.extend(_out_of_view(view.conversation))
    report.pinned.extend(sorted(view.conversation.pins))
    return report


def _sizes(view: View) -> pb.ContextReport:
    conversation, frame, reply = view.conversation, view.frame, view.reply
    rom = tokens.count(frame.rom) if frame.tools else frame.weight.tokens
    l1 = sum(item.weight.tokens for item in conversation.items)
    return pb.ContextReport(
        reply=reply.seq if reply else 0,
        model=f"{frame.settings.provider}/{frame.settings.model}",
        window_tokens=frame.window,
        reported_tokens=reply.body.usage.input if reply and isinstance(reply.body, Reply) else 0,
        segments=[
            pb.Segment(name="rom", tokens=rom),
            pb.Segment(name="kernel", tokens=frame.weight.tokens - rom, items=len(frame.tools)),
            pb.Segment(name="l2", tokens=conversation.l2_weight.tokens),
            pb.Segment(name="l1", tokens=l1, items=len(conversation.items)),
        ],
        summary_version=conversation.version,
    )


def _out_of_view(conversation: Conversation) -> Iterator[pb.OutOfView]:
    if conversation.reset_seq > 1:
        yield pb.OutOfView(first=1, last=conversation.reset_seq - 1, reason="reset")
    if fold := conversation.fold:
        first = fold.first
        for kept in (
            *(item.seq for item in conversation.items if item.seq <= fold.last),
            fold.last + 1,
        ):
            if first < kept:
                yield pb.OutOfView(first=first, last=kept - 1, reason="folded")
            first = kept + 1
    for item in conversation.items:
        if item.stubbed:
            yield pb.OutOfView(first=item.seq, last=item.seq, reason=item.stubbed)
