"""analyze_image."""

from collections.abc import Collection, Iterable

from treadle.core.images import NOT_AN_IMAGE, as_image
from treadle.core.tool import Tool, ToolContext, ToolError, ToolSource
from treadle.spec.problems import Report
from treadle.spec.project import Definition
from treadle.spec.sources import Sources
from treadle.tools.files.supplier import FileTools
from treadle.tools.function import FunctionTool, tool
from treadle.tools.host import Host

_MAX_BYTES = 20 * 1024 * 1024
_SECONDS = 300


class ImageTools:
    builtins: Collection[str] = ("analyze_image",)

    def __init__(self, host: Host, files: FileTools) -> None:
        self._host, self._files = host, files

    def supply(
        self, definition: Definition, sources: Sources, report: Report
    ) -> Iterable[Tool | ToolSource]:
        if "analyze_image" not in definition.spec.tools.builtin:
            return ()

        @tool(read_only=True, timeout=_SECONDS, retries=0)  # the model call has its own retries
        async def analyze_image(context: ToolContext, image_path: str, question: str = "") -> str:
            """Look at a PNG, JPEG, GIF or WebP file, and answer a question about it."""
            data = await self._files.read(definition, image_path, context, _MAX_BYTES)
            if (image := as_image(data)) is None:
                raise ToolError(f"not_an_image: the file {NOT_AN_IMAGE}")
            assert context._look is not None
            return await context._look(image, question.strip() or "Describe this image in detail.")

        return [FunctionTool(analyze_image, self._host.threads)]

    async def run(self) -> None:
        pass
