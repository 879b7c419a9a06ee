"""Writing the summary of a fold. This never fails for a model's sake."""

import asyncio
from collections.abc import Callable, Sequence
from itertools import islice

from treadle.context import summary, tokens
from treadle.context.conversation import Item
from treadle.core.entries import Folded
from treadle.core.errors import Fault, ProviderError, TreadleError
from treadle.core.logs import log
from treadle.core.model import Message
from treadle.core.tasks import in_daemon_thread
from treadle.runtime.building.agent import Compressor
from treadle.runtime.models.budgets import REFUSALS
from treadle.runtime.models.model_calls import Answer, ModelCalls
from treadle.runtime.models.payer import Payer

_MAX_PIECES = 200
_LEAST_PIECE = 48
_TAGS_TOKENS = 60
_MARGIN = 0.85  # for a tokenizer other than ours


async def summarise(
    base: Folded | None,
    items: Sequence[Item],
    models: ModelCalls,
    payer: Callable[[], Payer],
    scale: float,
) -> tuple[str, str]:
    """The summary, and an extract of whatever no model could add to it."""
    agent = payer().agent
    cap = agent.budget.summary
    written, extract = (base.summary, base.extract) if base else ("", "")

    def cut_up() -> tuple[int, list[tuple[int, str]]]:
        # For the smallest window, as any of them may have to take a piece.
        room = (
            min(
                (
                    int(each.usable * _MARGIN / scale) - each.frame.weight.tokens
                    for each in agent.compressors
                ),
                default=0,
            )
            - _TAGS_TOKENS
        )
        limit = min(int(cap * summary.WRITTEN_SHARE), room // 3)
        piece = room - max(limit, tokens.count(f"{written}\n{extract}"))
        if piece < _LEAST_PIECE:
            return limit, []
        return limit, list(islice(summary.pieces(items, piece), _MAX_PIECES + 1))

    limit, pieces = await in_daemon_thread(cut_up)
    left_from = 0
    for number, (left_from, piece) in enumerate(pieces):  # noqa: B007 (read after a break)
        old = f"{written}\n{extract}".strip()
        new = await _ask(old, piece, limit, models, payer()) if number < _MAX_PIECES else None
        if new is None:
            break
        written, extract = new, ""
    else:
        left_from = len(items) if pieces else 0

    def bounded() -> tuple[str, str]:
        kept = summary.trimmed(written, int(cap * summary.WRITTEN_SHARE))
        return kept, summary.extended_extract(extract, items[left_from:], cap - tokens.count(kept))

    return await in_daemon_thread(bounded)


async def _ask(old: str, piece: str, limit: int, models: ModelCalls, payer: Payer) -> str | None:
    agent, messages = payer.agent, [Message("user", summary.request_text(old, piece, limit))]

    async def ask(compressor: Compressor) -> Answer:
        request = compressor.frame.request("", messages, watched=False)
        try:
            async with asyncio.timeout(agent.spec.memory.memory_compression.timeout_seconds):
                return await models.side_call(payer, compressor.model, request)
        except TimeoutError:
            raise ProviderError(Fault.PASSING, "it timed out") from None

    try:
        answer = await models.first_that_works(agent.compressors, lambda each: each.model, ask)
    except TreadleError as error:
        if not (isinstance(error, ProviderError) or error.cause in REFUSALS):
            raise
        why = error.loggable
    else:
        text, stop = answer.finished.text.replace("\0", "").strip(), answer.finished.stop
        if stop == "blocked" or (stop == "length" and len(text) < len(old)):
            why = "it was cut short"
        elif new := await in_daemon_thread(
            lambda: summary.accepted(text, f"{old}\n{piece}", limit)
        ):
            return new
        else:
            why = "it was no shorter than the text" if text else "it was empty"
    log.warning("no summary; keeping an extract", agent=agent.spec.name, why=why)
    return None
