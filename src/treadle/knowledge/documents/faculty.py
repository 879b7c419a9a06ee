"""search_documents."""

from typing import Annotated, Any, Literal

from msgspec.structs import replace
from pydantic import Field

from treadle.core.errors import Code, TreadleError
from treadle.core.text import shorten
from treadle.core.tool import ToolContext, ToolError, ToolFault
from treadle.knowledge.documents.shelf import Filter, Passage, Shelf
from treadle.knowledge.faculty import Faculty
from treadle.knowledge.scene import scene_of
from treadle.spec.documents import MAX_RESULTS
from treadle.spec.fields import ANY_CASE, Share
from treadle.tools.function import FunctionTool, tool
from treadle.tools.threads import ToolThreads

_PROBLEMS_SHOWN = 10


class DocumentFaculty(Faculty):
    def __init__(self, shelf: Shelf, threads: ToolThreads) -> None:
        self.shelf = shelf
        search = FunctionTool(self.search_documents, threads)
        folders = shorten(", ".join(dict.fromkeys(each.label for each in shelf.sources)), 300)
        text = search.schema.description.format(folders=folders)
        search.schema = replace(search.schema, description=text)
        self.tools = [search]

    def problems(self) -> list[str]:
        problems = self.shelf.problems()
        more = len(problems) - _PROBLEMS_SHOWN
        rest = [f"{more:,} more: see `treadle documents status`."] if more > 0 else []
        return [*problems[:_PROBLEMS_SHOWN], *rest]

    @tool(read_only=True)
    async def search_documents(
        self,
        caller: ToolContext,
        query: str,
        limit: Annotated[int, Field(ge=1, le=MAX_RESULTS)] | None = None,
        path: str = "",
        type: Annotated[Literal["markdown", "text", "pdf", "csv"] | None, ANY_CASE] = None,
        metadata: dict[str, str | bool | int | float] | None = None,
        min_score: Share | None = None,
    ) -> dict[str, Any]:
        """Search the documents in: {folders}. Name the source of each passage that you use.

        Args:
            query: A question, some words, or an identifier.
            path: Only files that match this glob.
            metadata: Only documents that have all these values.
        """
        values = {key: str(value) for key, value in (metadata or {}).items()}
        try:
            wanted = Filter(path, type or "", values)
            found = await self.shelf.find(query, scene_of(caller), wanted, limit or 0, min_score)
            notes = [await self.shelf.caveat()]
            notes += [] if found else [await self._why_none(wanted)]
        except TreadleError as error:
            if error.code == Code.INVALID_ARGUMENT:
                raise ToolError(f"invalid_arguments: {error.message}") from None
            raise ToolFault(f"documents_unavailable: {error.message}") from None
        note = " ".join(filter(None, notes))
        return ({"note": note} if note else {}) | {"passages": list(map(_shown, found))}

    async def _why_none(self, wanted: Filter) -> str:
        every = [each for each in await self.shelf.entries(Filter()) if each.document.passages]
        if not every:
            return "No document is indexed."
        if not wanted or await self.shelf.entries(wanted):
            return "Nothing was found. Try other words."
        keys = sorted({key for each in every for key in each.metadata})
        known = f" The metadata keys: {shorten(', '.join(keys), 300)}." if keys else ""
        return f"No document passes these filters. A path looks like {every[0].path}.{known}"


def _shown(passage: Passage) -> dict[str, Any]:
    metadata = {k: v[0] if len(v) == 1 else v for k, v in passage.entry.metadata.items()}
    shown = {"path": passage.entry.path, "place": passage.place, "metadata": metadata}
    scored = {"score": round(passage.score, 2), "text": passage.text}
    return {key: value for key, value in shown.items() if value} | scored
