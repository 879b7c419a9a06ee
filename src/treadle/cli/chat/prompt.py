"""The interactive chat."""

import re
import sys
from contextlib import suppress

from treadle.cli.chat.conversation import Conversation
from treadle.cli.output import is_terminal, note
from treadle.cli.remote import CallFailed

_PROMPT = "> "
_HELP = "/new starts a new session, Ctrl-C cancels an answer, and /exit or Ctrl-D leaves."
_COMMAND = re.compile(r"/[a-z]+")


def interact(conversation: Conversation) -> None:
    _enable_line_editing()
    agent = conversation.agent
    note(f"Chatting with {agent.name} on {agent.metadata['model'] or 'no model yet'}.", bold=True)
    note(_HELP)
    while True:
        try:
            if not _obey(conversation, _read()):
                return
        except CallFailed as failure:
            failure.show()
        except KeyboardInterrupt:
            note("Cancelled.")


def _obey(conversation: Conversation, line: str) -> bool:
    """Returns whether the chat goes on."""
    of_skills = conversation.agent.metadata["commands"].split()
    match line.strip():
        case "/exit" | "/quit":
            return False
        case "/new":
            conversation.session = ""
            note("The next message starts a new session.")
        case command if _COMMAND.fullmatch(command) and command not in of_skills:
            note(_HELP if command == "/help" else f"There is no command {command}. {_HELP}")
            if of_skills:
                note(f"The agent's skills: {', '.join(of_skills)}")
        case text if text:
            conversation.ask(line)
    return True


def _read() -> str:
    note()
    try:
        if is_terminal(sys.stdout):
            return input(_PROMPT)
        note(_PROMPT, end="")  # input() would print it among the answers
        return input()
    except KeyboardInterrupt:
        return ""
    except EOFError:
        note()
        return "/exit"


def _enable_line_editing() -> None:
    """The history stays in memory: on disk it would be the one readable copy of the chat."""
    if is_terminal(sys.stdout):
        with suppress(ImportError):  # some builds of Python lack it
            import readline

            if "libedit" not in (readline.__doc__ or ""):
                readline.parse_and_bind("set enable-bracketed-paste on")  # a paste is one message
