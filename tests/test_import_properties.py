"""Whatever rows Loom left, the journal is valid and holds every text."""

import json
import re

import msgspec
from hypothesis import given, settings
from hypothesis import strategies as st

from treadle.context.conversation import Conversation
from treadle.context.render import without_stamp
from treadle.core.entries import Body
from treadle.core.speech import whole_text
from treadle.importing.journal import Journal
from treadle.store.loom import LoomMessage, LoomSession, LoomSnapshot

IDS = st.sampled_from(["", "a", "b", "loom00000", "loom00001", "no spaces", "x" * 99])
ODD_JSON = st.sampled_from(
    [
        *("", "null", "[]", "{", "7", "[null]", "[{}]", "[" * 5000, "9" * 5000),
        '[{"ID": 3, "Name": ["x"], "Input": "\\ud800"}]',
        '[{"id": "a", "name": "a b\\ud800", "input": {"n": NaN}}]',
        '{"Success": false, "Error": "text", "Data": {"a": "\\udc00"}, "ExecutionTimeMs": 1e99}',
    ]
)
CALLS = st.lists(IDS, max_size=3).map(lambda ids: json.dumps([{"ID": i, "Name": "f"} for i in ids]))
ROWS = st.fixed_dictionaries(
    {
        "role": st.sampled_from(["user", "assistant", "tool", "assistant", "tool", "system", ""]),
        "content": st.sampled_from(["said", "said", "", " \n", "\0"]),
        "tool_calls_json": CALLS | ODD_JSON,
        "tool_use_id": IDS,
        "tool_result_json": ODD_JSON,
        "timestamp": st.sampled_from([1_750_000_000, 0, -5, 1e18]),
        "turn": st.integers(0, 2),
    }
)
SUMMARIES = st.sampled_from(['{"n": 1, "text": "msg:1-99, msg:3"}', '{"text": ""}', "["])


def viewed(entries):
    conversation = Conversation()
    for entry in entries:
        conversation.apply(entry)
    return conversation


@settings(max_examples=100)
@given(st.lists(ROWS, max_size=12), st.integers(0, 12), st.lists(SUMMARIES, max_size=2))
def test_any_history_becomes_a_valid_journal(rows, folded, summaries):
    messages = [
        LoomMessage(
            n, **row | {"content": row["content"].replace("said", f"<{n}>")}, folded=n <= folded
        )
        for n, row in enumerate(rows, 1)
    ]

    journal = Journal(
        LoomSession(b"s", "s"), messages, [LoomSnapshot("fold", s) for s in summaries], "a"
    )

    entries, view = journal.entries, viewed(journal.entries)
    assert [entry.seq for entry in entries] == list(range(1, len(entries) + 1))
    for entry in entries:
        assert msgspec.json.decode(msgspec.json.encode(entry.body), type=Body) == entry.body
    texts = re.findall(r"<\d+>", " ".join(map(whole_text, entries)))
    assert sorted(texts) == sorted(m.content for m in messages if m.content.startswith("<"))
    assert not view.open_turns
    restored = viewed(entries[journal.restore_from - 1 :])
    assert (restored.l2, restored.messages()) == (view.l2, view.messages())

    awaited, ids = [], []
    assert [message.role for message in view.messages()[:1]] in ([], ["user"])
    for message in map(without_stamp, view.messages()):
        assert message.text.strip() or message.calls
        assert message.call_id == (awaited.pop(0) if awaited else "")
        awaited += [call.id for call in message.calls]
        ids += [call.id for call in message.calls]
    assert not awaited and len(ids) == len(set(ids))
