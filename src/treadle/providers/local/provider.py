"""The provider that serves every local model."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from pathlib import Path

from treadle.core.errors import ProviderError
from treadle.core.model import Delta, Finished, ModelEvent, ModelRequest
from treadle.core.tasks import in_daemon_thread
from treadle.providers.answer import Answer
from treadle.providers.local.checkpoint import Checkpoint, Config
from treadle.providers.local.extra import require_extra
from treadle.providers.local.preparation import Preparations
from treadle.providers.local.source import Source, cached_snapshot, locate
from treadle.providers.local.worker import Worker

_ASSUMED_WINDOW = 8192


class LocalProvider:
    """A model is a Hugging Face id or a folder: absolute, under `~`, or relative to `root`."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._preparations = Preparations()
        self._worker = Worker()

    def problem(self, model: str) -> str | None:
        """What is sure to fail, as far as a quick look without the network can tell."""
        try:
            require_extra()
            locate(model, self._root)
        except ProviderError as error:
            return error.message
        return None

    def window(self, model: str) -> int:
        """The context length if the model's configuration is on disk, else 8192."""
        with suppress(ProviderError):  # the first call reports what is wrong
            source = locate(model, self._root)
            folder = source.converted if source.converted.is_dir() else source.folder
            if folder := folder or cached_snapshot(model):
                return Checkpoint(model, folder).read("config.json", Config).max_position_embeddings
        return _ASSUMED_WINDOW

    async def prepare(self, model: str) -> None:
        """Download, convert and load the model, so that the first call need not."""
        async with aclosing(self._run(model, None)) as events:
            async for _ in events:
                pass

    def stream(self, request: ModelRequest) -> AsyncGenerator[ModelEvent, None]:
        return self._run(request.settings.model, request)

    async def aclose(self) -> None:
        """Loading a model or reading a prompt can outlast this. A normal exit waits for them."""
        await asyncio.gather(self._preparations.aclose(), self._worker.aclose())

    async def _run(
        self, model: str, request: ModelRequest | None
    ) -> AsyncGenerator[ModelEvent, None]:
        source, converted = await in_daemon_thread(lambda: self._look_up(model))
        if not converted:
            async with aclosing(self._preparations.follow(source)) as reports:
                async for report in reports:
                    yield report
        answer = Answer(parse_calls=False, expect_lone_tag=False)
        async with aclosing(self._worker.run(source, request)) as events:
            async for event in events:
                due = answer.feed(event.text) if isinstance(event, Delta) else []
                if isinstance(event, Finished):
                    due, event = answer.finish(event)
                for each in due:
                    yield each
                if not isinstance(event, Delta):
                    yield event

    def _look_up(self, model: str) -> tuple[Source, bool]:
        require_extra()
        source = locate(model, self._root)
        return source, source.converted.is_dir()
