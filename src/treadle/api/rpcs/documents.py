"""DocumentService."""

from treadle._proto.treadle.v1 import documents_pb2 as pb
from treadle.api.access.agents import agent_for
from treadle.api.rpcs.calls import Call, page_of, page_size, require_not_negative
from treadle.core.errors import Code, TreadleError
from treadle.knowledge.documents.faculty import DocumentFaculty
from treadle.knowledge.documents.index import trouble_of
from treadle.knowledge.documents.reading import type_of
from treadle.knowledge.documents.shelf import Entry, Filter, Shelf
from treadle.knowledge.scene import Visit
from treadle.runtime.engine import Engine
from treadle.spec.documents import MAX_RESULTS

_MAX_PROBLEMS = 1_000


class DocumentRpcs:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    async def GetDocumentStatus(
        self, request: pb.GetDocumentStatusRequest, call: Call
    ) -> pb.GetDocumentStatusResponse:
        shelf, _ = await self._shelf(request.agent, call)
        progress = await shelf.progress()
        return pb.GetDocumentStatusResponse(
            stage="done" if progress.is_done else "embedding" if progress.is_read else "reading",
            files=progress.files,
            files_read=progress.files - progress.unread,
            passages=progress.passages,
            passages_embedded=progress.embedded,
            index=shelf.spec.index,
            problems=shelf.problems()[:_MAX_PROBLEMS],
            obstacles=shelf.obstacles(),
        )

    async def ListDocuments(
        self, request: pb.ListDocumentsRequest, call: Call
    ) -> pb.ListDocumentsResponse:
        shelf, _ = await self._shelf(request.agent, call)
        limit, offset = page_size(request.limit, request.offset), request.offset
        entries = await shelf.entries(Filter(request.path, request.type))
        page = list(page_of(map(_document, entries[offset : offset + limit])))
        end = offset + len(page)
        return pb.ListDocumentsResponse(documents=page, next_offset=end * (end < len(entries)))

    async def SearchDocuments(
        self, request: pb.SearchDocumentsRequest, call: Call
    ) -> pb.SearchDocumentsResponse:
        shelf, visit = await self._shelf(request.agent, call)
        require_not_negative(limit=request.limit)
        if request.limit > MAX_RESULTS or not 0 <= request.min_score <= 1:
            message = f"limit is at most {MAX_RESULTS}, and min_score from 0 to 1."
            raise TreadleError(Code.INVALID_ARGUMENT, message)
        least = request.min_score if request.HasField("min_score") else None
        wanted = Filter(request.path, request.type, dict(request.metadata))
        passages = (
            pb.DocumentPassage(
                path=entry.path, place=place, text=text, score=score, metadata=_metadata(entry)
            )
            for entry, place, text, score in await shelf.find(
                request.query, visit, wanted, request.limit, least
            )
        )
        return pb.SearchDocumentsResponse(passages=page_of(passages), note=await shelf.caveat())

    async def ReindexDocuments(
        self, request: pb.ReindexDocumentsRequest, call: Call
    ) -> pb.ReindexDocumentsResponse:
        shelf, _ = await self._shelf(request.agent, call)
        shelf.look_again(force=request.force)
        return pb.ReindexDocumentsResponse()

    async def _shelf(self, agent: str, call: Call) -> tuple[Shelf, Visit]:
        visit = self._engine.visits.visit(call.owner, await agent_for(self._engine, call, agent))
        if not (faculty := DocumentFaculty.among(visit.faculties)):
            message = f'The agent "{visit.spec.name}" has no documents. Give it spec.knowledge.'
            raise TreadleError(Code.FAILED_PRECONDITION, message)
        return faculty.shelf, visit


def _document(entry: Entry) -> pb.Document:
    document = entry.document
    line = f"line {document.line}: " if document.line else ""
    return pb.Document(
        path=entry.path,
        type=type_of(document.path),
        passages=document.passages,
        metadata=_metadata(entry),
        broken=bool(document.problem),
        problem=line + trouble_of(document),
    )


def _metadata(entry: Entry) -> dict[str, str]:
    return {key: ", ".join(values) for key, values in entry.metadata.items()}
