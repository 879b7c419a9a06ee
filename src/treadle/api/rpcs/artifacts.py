"""The artifact RPCs."""

import base64

from treadle._proto.loom.v1 import artifact_pb2 as pb
from treadle.api.rpcs.calls import REPLY_BYTES, Call, page_of, require_not_negative
from treadle.core.artifacts import Artifact, Draft, Shelf
from treadle.core.errors import Code, TreadleError, invalid
from treadle.core.tasks import in_daemon_thread
from treadle.core.text import shorten
from treadle.runtime.engine import Engine
from treadle.spec.limits import MIB
from treadle.store.artifacts import ArtifactFilter
from treadle.tools.files.archives import NotUnpacked, members

_DEFAULT_PAGE, _DEFAULT_HITS, _MAX_PAGE = 50, 20, 500
_SOURCES = ("user", "generated", "agent")
_MAX_AGENT_CHARACTERS = 256
_MAX_TAGS = 32


class ArtifactRpcs:
    def __init__(self, engine: Engine) -> None:
        self._store, self._max_bytes = engine.artifacts, engine.spec.artifacts.max_bytes

    async def ListArtifacts(
        self, request: pb.ListArtifactsRequest, call: Call
    ) -> pb.ListArtifactsResponse:
        require_not_negative(offset=request.offset, limit=request.limit)
        if len(request.tags) > _MAX_TAGS:
            raise invalid(f"Give at most {_MAX_TAGS} tags.")
        wanted = ArtifactFilter(
            _shelf(call),
            request.source,
            request.content_type,
            request.tags,
            request.include_deleted,
        )
        limit = min(request.limit or _DEFAULT_PAGE, _MAX_PAGE)
        found, total = await self._store.page(wanted, request.offset, limit)
        return pb.ListArtifactsResponse(artifacts=page_of(map(_message, found)), total_count=total)

    async def GetArtifact(
        self, request: pb.GetArtifactRequest, call: Call
    ) -> pb.GetArtifactResponse:
        if request.id:
            return pb.GetArtifactResponse(artifact=_message(await self._get(request.id, call)))
        if not request.name:
            raise invalid("Give the artifact's id or its name.")
        shelf = _shelf(call)
        found = await self._store.named(shelf, request.name)
        if not (found or shelf.session_id):
            found = await self._store.newest_named(shelf.owner, request.name)
        if not found:
            raise _missing(request.name)
        return pb.GetArtifactResponse(artifact=_message(found))

    async def UploadArtifact(
        self, request: pb.UploadArtifactRequest, call: Call
    ) -> pb.UploadArtifactResponse:
        source, agent, content = request.source or "user", request.source_agent_id, request.content
        if not request.name or not content:
            raise invalid("An artifact needs a name and some content.")
        if source not in _SOURCES:
            raise invalid(f"source must be one of: {', '.join(_SOURCES)}.")
        if len(agent) > _MAX_AGENT_CHARACTERS:
            raise invalid(f"source_agent_id may have {_MAX_AGENT_CHARACTERS} characters.")
        shelf, notes = _shelf(call), (source, agent, request.purpose, tuple(request.tags))
        stored = await self._store.put(shelf, Draft(request.name, content, *notes), "rename")
        try:
            files = await in_daemon_thread(lambda: members(stored.name, content, self._max_bytes))
            for name, data in files.items():
                await self._store.put(shelf, Draft(name, data, *notes), "rename")
        except NotUnpacked as why:
            call.warn(f"the archive is stored but not unpacked, as {why}")
        except TreadleError as error:
            call.warn(f"the archive is stored but only partly unpacked ({error.code})")
        return pb.UploadArtifactResponse(artifact=_message(stored))

    async def DeleteArtifact(
        self, request: pb.DeleteArtifactRequest, call: Call
    ) -> pb.DeleteArtifactResponse:
        await self._store.delete(await self._get(request.id, call), hard=request.hard_delete)
        return pb.DeleteArtifactResponse(success=True)

    async def SearchArtifacts(
        self, request: pb.SearchArtifactsRequest, call: Call
    ) -> pb.SearchArtifactsResponse:
        require_not_negative(limit=request.limit)
        if not request.query.strip():
            raise invalid("query is empty. Give some words to look for.")
        limit = min(request.limit or _DEFAULT_HITS, _MAX_PAGE)
        found = await self._store.search(_shelf(call), request.query, limit)
        return pb.SearchArtifactsResponse(artifacts=page_of(map(_message, found)))

    async def GetArtifactContent(
        self, request: pb.GetArtifactContentRequest, call: Call
    ) -> pb.GetArtifactContentResponse:
        require_not_negative(max_size_mb=request.max_size_mb)
        if request.encoding not in ("", "text", "base64"):
            raise invalid("encoding must be text, which is the bytes as they are, or base64.")
        artifact, offset = await self._get(request.id, call), _offset(call)
        if artifact.deleted_at:
            raise _missing(request.id)
        encoding = request.encoding or ("text" if artifact.is_text else "base64")
        room = REPLY_BYTES if encoding == "text" else REPLY_BYTES // 4 * 3
        if request.max_size_mb and artifact.size > request.max_size_mb * MIB:
            problem = f"The artifact has {artifact.size:,} bytes, which is over max_size_mb."
            raise TreadleError(Code.FAILED_PRECONDITION, problem)
        if offset is None and artifact.size > room:
            raise TreadleError(
                Code.FAILED_PRECONDITION,
                f"The artifact has {artifact.size:,} bytes, too many for one reply. Read it in "
                "pieces with the request metadata artifact-offset, or `treadle artifacts export`.",
            )
        content = await self._store.content(artifact, offset or 0, room)
        if not offset:
            await self._store.note_access(artifact)
        content = content if encoding == "text" else base64.b64encode(content)
        return pb.GetArtifactContentResponse(content=content, encoding=encoding)

    async def GetArtifactStats(
        self, request: pb.GetArtifactStatsRequest, call: Call
    ) -> pb.GetArtifactStatsResponse:
        counts = await self._store.counts(call.owner)
        return pb.GetArtifactStatsResponse(
            total_files=counts.files,
            total_size_bytes=counts.size,
            user_files=counts.uploaded,
            generated_files=counts.generated,
            deleted_files=counts.deleted,
        )

    async def _get(self, artifact_id: str, call: Call) -> Artifact:
        if not artifact_id:
            raise invalid("Give the artifact's id.")
        if found := await self._store.get(call.owner, artifact_id):
            return found
        raise _missing(artifact_id)


def _shelf(call: Call) -> Shelf:
    session_id = call.metadata.get("session-id")
    return Shelf(*call.session(str(session_id))) if session_id else Shelf(call.owner)


def _offset(call: Call) -> int | None:
    if (given := call.metadata.get("artifact-offset")) is None:
        return None
    if not (given.isascii() and given.isdigit() and len(given) < 19):
        raise invalid("artifact-offset must be a number of bytes, such as 0.")
    return int(given)


def _message(artifact: Artifact) -> pb.Artifact:
    session_id = artifact.session_id
    return pb.Artifact(
        id=artifact.id,
        name=artifact.name,
        path=f"sessions/{session_id}/{artifact.name}" if session_id else artifact.name,
        source=artifact.source,
        source_agent_id=artifact.agent,
        purpose=artifact.purpose,
        content_type=artifact.content_type,
        size_bytes=artifact.size,
        checksum=artifact.checksum,
        created_at=int(artifact.created_at),
        updated_at=int(artifact.updated_at),
        last_accessed_at=int(artifact.accessed_at),
        access_count=artifact.access_count,
        tags=artifact.tags,
        metadata={"session_id": session_id} if session_id else {},
        deleted_at=int(artifact.deleted_at or 0),
    )


def _missing(reference: str) -> TreadleError:
    return TreadleError(Code.NOT_FOUND, f'There is no artifact "{shorten(reference, 200)}".')
