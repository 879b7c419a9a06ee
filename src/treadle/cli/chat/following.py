"""Showing a turn to its end, and putting its questions to whoever is at the terminal."""

import sys
from collections.abc import Callable
from contextlib import aclosing, closing

from treadle import events
from treadle.cli.chat.asking import Asker
from treadle.cli.chat.turn_view import TurnView
from treadle.cli.output import is_terminal
from treadle.client import Client, Turn


async def follow(
    client: Client,
    turn_id: str,
    *,
    streams: bool,
    answers: bool,
    on_tool: Callable[[events.ToolEnded], None] | None = None,
) -> Turn:
    is_asking, asker = is_terminal(sys.stdin), Asker(client)
    with closing(
        TurnView(client.server, streams=streams, answers=answers, is_asking=is_asking)
    ) as view:
        async with aclosing(client.watch(turn_id)) as watched, aclosing(asker):
            async for event in watched:
                if is_asking:
                    await asker.follow(event, view.show)
                else:
                    view.show(event)
                if isinstance(event, events.ToolEnded) and on_tool:
                    on_tool(event)
                elif isinstance(event, events.Ended):
                    ended = event.turn
    return ended
