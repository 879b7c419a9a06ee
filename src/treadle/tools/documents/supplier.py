"""parse_document."""

from collections.abc import Collection, Iterable
from importlib.util import find_spec
from typing import Annotated, Literal

from treadle.core.tool import Tool, ToolContext, ToolSource
from treadle.spec.fields import ANY_CASE
from treadle.spec.problems import Report
from treadle.spec.project import Definition
from treadle.spec.sources import Sources
from treadle.tools.documents.job import INSTALL_EXTRA, Job
from treadle.tools.documents.options import Options
from treadle.tools.documents.process import SECONDS, Parsers
from treadle.tools.files.supplier import FileTools
from treadle.tools.function import FunctionTool, tool
from treadle.tools.host import Host

_MAX_FILE_BYTES = 100 * 1024 * 1024


class DocumentTools:
    builtins: Collection[str] = ("parse_document",)

    def __init__(self, host: Host, files: FileTools) -> None:
        self._host, self._files = host, files
        self._parsers = Parsers()

    def supply(
        self, definition: Definition, sources: Sources, report: Report
    ) -> Iterable[Tool | ToolSource]:
        listed = definition.spec.tools.builtin
        if "parse_document" not in listed:
            return ()
        if not (find_spec("pypdf") and find_spec("openpyxl")):
            place = definition.place("tools", "builtin", listed.index("parse_document"))
            report.warn(place, f"parse_document reads only CSV here. {INSTALL_EXTRA}")
        reader = _Reader(definition, self._files, self._parsers)
        return [FunctionTool(reader.parse_document, self._host.threads)]

    async def run(self) -> None:
        pass


class _Reader:
    def __init__(self, definition: Definition, files: FileTools, parsers: Parsers) -> None:
        self._definition, self._files, self._parsers = definition, files, parsers

    @tool(read_only=True, timeout=3 * SECONDS)  # it may wait for other calls' files first
    async def parse_document(
        self,
        context: ToolContext,
        file_path: str,
        format: Annotated[Literal["auto", "csv", "pdf", "xlsx"], ANY_CASE] = "auto",
        options: Options | None = None,
    ) -> str:
        """Read the rows of a CSV or Excel file, or the text of a PDF."""
        options = options or Options()
        asked = list(options.model_dump(exclude_defaults=True))
        job = Job(name=file_path, format=format, asked=asked, **options.for_job())
        return await self._parsers.parse(
            job, lambda: self._files.read(self._definition, file_path, context, _MAX_FILE_BYTES)
        )
