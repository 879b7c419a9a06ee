"""What is said. A message names its session and turn, so both ends know the whole history.

A session's id begins with its plot, which tells the model how to behave.
"""

import re
import secrets
from collections.abc import Awaitable, Callable
from typing import Literal

from bench.harness.tools import price_of, stock_of

Tool = Callable[[str], Awaitable[str]]
# At once; at once, after two tool calls; after SLOW_SECONDS; a delta every DRIP_SECONDS.
Plot = Literal["plain", "tools", "slow", "drip"]

MODEL = "gpt-4o-mini"  # one with a known price and window, so that servers do their accounting
SYSTEM_PROMPT = "You are a helpful assistant. Answer briefly."
AGENTS: dict[str, tuple[Tool, ...]] = {"assistant": (), "clerk": (stock_of, price_of)}
MESSAGE_LENGTH = 200
SLOW_SECONDS, DRIP_SECONDS = 0.2, 20

_FILLER = "The weaver throws the shuttle, and the cloth grows by one more thread. " * 3
_PLACE = re.compile(r"question ([a-z]+-[0-9a-f]+) ([0-9]{1,4}) ")


def new_session(plot: Plot) -> str:
    return f"{plot}-{secrets.token_hex(8)}"


def plot_of(session: str) -> str:
    return session.partition("-")[0]


def agent_of(session: str) -> str:
    return "clerk" if plot_of(session) == "tools" else "assistant"


def question(session: str, turn: int) -> str:
    return _padded(f"question {session} {turn}")


def item(session: str, turn: int) -> str:
    """What the model asks both tools about."""
    return f"{session}/{turn}"


def results(session: str, turn: int) -> dict[str, str]:
    """By tool."""
    asked = item(session, turn)
    return {"stock_of": f"There are 3 of {asked}.", "price_of": f"The price of {asked} is 5."}


def answer(session: str, turn: int) -> str:
    return _padded(f"answer {session} {turn}")


def place_of(asked: str) -> tuple[str, int] | None:
    """The session and turn of a question. A server may have put text around it."""
    found = _PLACE.search(asked)
    return (found[1], int(found[2])) if found else None


def _padded(start: str) -> str:
    return f"{start} {_FILLER}"[: MESSAGE_LENGTH - 1] + "."
