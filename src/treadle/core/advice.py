"""For each cause of a failed turn: whether sending it again may help, and what to do."""

from typing import NamedTuple


class Advice(NamedTuple):
    retryable: bool
    action: str


_BY_CAUSE = {
    "model_setup": Advice(False, "Correct the agent's llm block or the provider's settings."),
    "model_auth": Advice(False, "Give the server a valid key for this provider."),
    "model_quota": Advice(False, "Add credit with the provider, or choose another model."),
    "model_rate_limit": Advice(True, "Wait a while, and send the message again."),
    "model_overflow": Advice(False, "Set llm.max_context_tokens to the model's true window."),
    "model_bad_request": Advice(False, "Reword the message, or correct the agent's llm block."),
    "model_passing": Advice(True, "Send the message again when the provider is back."),
    "truncated_calls": Advice(False, "Raise llm.max_tokens, or ask for less at a time."),
    "required_tool": Advice(True, "Reword the message, or use a model that can call tools."),
    "output_schema": Advice(True, "Simplify llm.output_schema, or use a stronger model."),
    "budget": Advice(False, "Wait for the next day, start another session, or raise the budget."),
    "unknown_price": Advice(False, "Set llm.price, or give the budget in tokens."),
    "no_revision": Advice(False, "Correct the agent's file. `treadle agents` says what is wrong."),
    "revision_lost": Advice(True, "Send the message again, to run it on the live revision."),
    "crash_loop": Advice(False, "Find what stops the server, most likely the turn's last tool."),
    "store_failed": Advice(True, "Try again once the store is back, or has room on its disk."),
    "store_damaged": Advice(False, "Stop the server, and run `treadle db verify`."),
    "suspended": Advice(True, "Send the same request with the same key once the server is back."),
    "busy": Advice(True, "Wait until the session's turn has ended, or let the message queue."),
    "unauthenticated": Advice(False, "Send a valid token. `treadle keys create` makes one."),
    "permission_denied": Advice(False, "Ask an operator for a key that allows this."),
    "rate_limited": Advice(True, "Wait for the seconds in retry_after, and try again."),
    "deadline_exceeded": Advice(True, "Raise timeout_seconds, or ask for less at a time."),
    "unavailable": Advice(True, "Wait a while, and send the message again."),
    "resource_exhausted": Advice(True, "Wait a while, and send the message again."),
    "cancelled": Advice(True, "Send the message again if it is still wanted."),
    "aborted": Advice(True, "Send the message again if it is still wanted."),
    "internal": Advice(False, "Report it, with the server's log."),
}


def advice_for(cause: str) -> Advice:
    return _BY_CAUSE.get(cause) or Advice(False, "Correct what the error names, and try again.")
