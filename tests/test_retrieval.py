"""Out of view is not gone: stubs, query_tool_result, recall, and the operators' commands."""

import json
import re
import signal
import sqlite3

import pytest
from cli_support import Treadle
from hypothesis import given
from hypothesis import strategies as st
from memory_support import Windowed, context_of, prompt_tokens, words
from support import ask, history, journal, one_agent, open_store, refused, with_tools

from treadle._proto.loom.v1 import session_pb2
from treadle._proto.treadle.v1 import sessions_pb2
from treadle.context import paging, tokens
from treadle.store import passages, table_query
from treadle.testing import Reply, call

SHOP = """
import treadle

@treadle.tool
def orders() -> list:
    rows = [{"id": n, "city": ["Oslo", "Lima"][n % 2], "note": "x" * 70} for n in range(20_000)]
    rows[12_345]["note"] = "lost\\nParcel ZX-9931_b"
    return rows

@treadle.tool
def text(size: int) -> str:
    return "".join(f"line {n}\\n" for n in range(size))

@treadle.tool
def manual(size: int) -> str:
    return text(size)
"""
WINDOW = {"llm": {"max_context_tokens": 8000}}


async def use(server, model, name, session="s", **arguments):
    model.will(call(name, arguments), "OK.")
    await ask(server, "Go", session=session)
    return model.requests[-1].texts[-1]


@pytest.mark.slow
async def test_a_large_result_is_a_stub_that_can_be_paged_searched_and_queried(serve, model):
    env = {"TREADLE_LIMITS_QUERY_SECONDS": "2"}
    server = await serve(with_tools(SHOP, "orders", **WINDOW), env=env)
    stub = await use(server, model, "orders")
    seq = int(re.search(r"message_id (\d+)", stub)[1])
    await server.restart(signal.SIGKILL)

    async def query(**arguments):
        return await use(server, model, "query_tool_result", **{"message_id": seq} | arguments)

    assert "a JSON array of 20,000" in stub and '{"id":0,"city":"Oslo"' in stub
    header, *rows = (await query(offset=10, limit=2)).splitlines()
    assert header == f"[msg:{seq}, rows 10 to 11 of 20000. More at offset 12.]"
    assert [json.loads(row)["id"] for row in rows] == [10, 11]
    assert model.requests[-1].texts[2] == stub
    assert "row 12345: " in await query(message_id=f"msg:{seq}", search="parcel zx")
    assert (await query(sql="SELECT city, count(*) n FROM results GROUP BY 1")).splitlines()[
        1:
    ] == [
        '["city", "n"]',
        '["Lima", 10000]',
        '["Oslo", 10000]',
    ]
    for unbounded in (await query(limit=10**6), await query(sql="SELECT * FROM results")):
        assert "ore" in unbounded.splitlines()[0] and tokens.count(unbounded) < 1500
    forever = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i FROM n) SELECT count(*) FROM n"
    assert "limits.query_seconds" in await query(sql=forever)
    assert "columns: id, city, note" in await query(sql="DELETE FROM results")
    assert "invalid_offset" in await query(offset=20_000)
    assert "not_found" in await query(message_id=9_999)
    assert "invalid_arguments" in await query(offset=-1)
    found = await use(server, model, "recall", query="parcel ZX-9931_b")
    assert found.splitlines()[1].startswith(f"msg:{seq} orders: ") and "Parcel ZX-9931_b" in found
    assert max(map(prompt_tokens, model.requests)) < 7200
    assert len((await history(server, "s", offset=2, limit=1))[0][1]) > 2_000_000


async def test_a_passage_with_every_keyword_comes_before_short_ones_with_some(serve, model):
    server = await serve(with_tools(SHOP, "text"))
    model.otherwise = "OK."
    fact = f"{words(150)} The budget of the Lisbon depot is 4711."
    for message in (fact, *["Lisbon depot, Lisbon depot", "Budget"] * 4):
        await ask(server, message, session="s")

    found = await use(server, model, "recall", query="Lisbon depot budget")

    assert "4711" in found.splitlines()[1] and "Lisbon depot, Lisbon" in found


async def test_the_threshold_is_a_key_and_named_tools_are_exempt(serve, model):
    memory = {"shared_memory_threshold_bytes": 600, "keep_whole": ["manual"]}
    server = await serve(with_tools(SHOP, "text", "manual", memory=memory, **WINDOW))

    assert (await use(server, model, "text", size=60)).endswith("line 59\n")
    assert "too large to show: 790 bytes, 100 lines" in await use(server, model, "text", size=100)
    assert (await use(server, model, "manual", size=600)).endswith("line 599\n")
    assert "too large to show" in await use(server, model, "manual", size=6000)

    model.will(Reply(calls=[call("recall", {"range": f"msg:{n}-99"}) for n in range(1, 11)]), "OK.")
    await ask(server, "Read it all", session="s")
    assert all(len(text.encode()) <= 600 for text in model.requests[-1].texts[-10:])


async def test_a_message_larger_than_the_window_is_stored_stubbed_and_pageable(serve, model):
    server = await serve(one_agent(llm={"max_context_tokens": 2000}))
    llm = Windowed(model, 2000)
    message = (
        "Sum this up. <|endoftext|>" + " " * 1_000_000 + "日本語" * 2000 + " The code is 4711."
    )
    search = call("query_tool_result", {"message_id": 1, "search": "code is"})
    steps = iter([Reply(calls=[search, call("recall", {"query": "code"})]), "Done.", "OK."])
    llm.answer = lambda _: next(steps)

    assert (await ask(server, message, session="s")).text == "Done."
    await ask(server, words(1300), session="whole")

    assert llm.asked[0].texts[0].startswith("[msg:1 is too large to show: 1,018,044 bytes, 1 line.")
    assert "Sum this up. <|endoftext|>" in llm.asked[0].texts[0]
    assert all("The code is 4711" in found for found in llm.asked[1].texts[-2:])
    assert llm.asked[2].texts == [words(1300)] and llm.overflows == 0
    assert (await history(server, "s"))[0] == ("user", message)


FACTS = {
    "order_id INV-2024-0071": "The order_id is INV-2024-0071, not INV-2024-0017.",
    "zoe cafe": "Zoë runs the Café in Besançon.",
    "Besanc\u0327on": "Zoë runs the Café in Besançon.",
    "東京": "来週は東京タワーで会議があります。",
    "会议室在哪里": "我们的会议室在三楼。",
    "서울": "내일 서울에서 만나요.",
    "ＡＢＣ１２３": "The plate is ABC123.",
    "МОСКВА": "Наш офис: Москва.",
    "src/app.py": "The fault is in src/app.py, line 3.",
    "invoices paid": "She pays each invoice early.",
    'NEAR("walrus" AND tusk*) -x text:^y OR': "A walrus has a tusk.",
    '"unclosed quokka': "A quokka\0smiles.",
}


async def test_recall_finds_what_was_folded_in_any_script(serve, model):
    server = await serve(one_agent(tools=["recall"]))
    model.otherwise = "Noted."
    await ask(server, "Another session's walrus.", session="other")
    for fact in (*dict.fromkeys(FACTS.values()), "The order_id is INV-2024-0072.", "京都と関東"):
        await ask(server, f"{words(400)} {fact} {words(400)}", session="s")
    await server.client.sessions.CompactSession(sessions_pb2.CompactSessionRequest(session_id="s"))
    await server.restart(signal.SIGKILL)

    for query, fact in FACTS.items():
        found = await use(server, model, "recall", query=query)
        best = found.splitlines()[1]
        assert fact.replace("\0", " ").rstrip(".。") in best and len(best) < 500, query
        assert "Another session" not in found and "recall" not in found
    for query in ("*", '" ( )', "nowhere"):
        assert "Nothing matches" in await use(server, model, "recall", query=query)
    assert "Nothing matches" in await use(server, model, "recall", query="walrus", range="1-3")

    header, asked, answered = (await use(server, model, "recall", range="msg:1-3")).splitlines()
    assert (header, answered) == ("[The whole range.]", "msg:2 assistant: Noted.")
    assert asked.startswith("msg:1 user [") and "INV-2024-0071" in asked
    assert re.match(r"\[More: msg:\d+-99\.\]", await use(server, model, "recall", range="1-99"))
    for wrong in ({}, {"range": "yesterday"}, {"words": "x"}):
        assert "invalid_arguments" in await use(server, model, "recall", **wrong)


async def test_one_huge_result_does_not_crowd_out_other_matches(serve, model):
    log = (
        "import treadle\n@treadle.tool\ndef log() -> str:\n    return ('lag ' + '-' * 600) * 12_000"
    )
    server = await serve(with_tools(log, "log"))
    model.will("Noted.")
    await ask(server, f"The lag is 30. {words(200)}", session="s")
    await use(server, model, "log")

    assert "The lag is 30." in await use(server, model, "recall", query="lag")


@pytest.mark.parametrize("wanted", ["zoë", "ÉCOLE", "東京", "🦭", 'said "hi"', "one two", "a\\b"])
@pytest.mark.parametrize("escaped", [True, False])
def test_a_search_sees_through_the_escapes_of_json(wanted, escaped):
    rows = ["other", {"text": 'Zoë école 東京 🦭 said "hi" one\ntwo a\\b'}]
    text = json.dumps(rows, ensure_ascii=escaped)
    found = paging.search(1, text, wanted, 0, 10, paging.PageSize(500, 2000, 400))
    assert found.startswith("[msg:1, 1 matching rows.]\nrow 1: ")


@pytest.mark.parametrize("at", [0, 997, 49_997, 50_000, 55_997, 120_000])
def test_a_search_finds_each_match_in_a_long_line(at):
    text = "." * at + "needle" + "." * 1000 + "needle"
    found = paging.search(1, text, "needle", 0, 10, paging.PageSize(500, 2000, 1000))
    assert re.findall(r"row (\d+)", found) == [str(at // 1000), str((at + 1006) // 1000)]


@pytest.mark.parametrize(
    "text",
    [
        r'Saving it. [calls write {"text": "one\nreports"}]',
        r'["one\nreports"]',
        r'"one\nreports"',
        r'"C:\new\reports" is the folder',
        r'[urgent] C:\reports holds {"a": 1}',
    ],
)
def test_the_index_reads_escapes_in_json_and_only_there(text):
    assert re.search(r"\breports", "".join(passages.passages(text)))


@pytest.mark.slow
async def test_operators_search_inspect_pin_compact_and_fork(serve, model):
    server = await serve(one_agent(**WINDOW))
    llm = Windowed(model, 8000)
    treadle = Treadle(server.env | {"TREADLE_SERVER": server.address})
    for text in ("Never ship on Fridays.", words(200, "second"), words(1500, "third"), "fourth"):
        await ask(server, text, session="s")

    (hit,) = (await treadle("sessions", "search", "friday", "--json")).json
    assert (hit["session_id"], hit["message"], hit["passage"]) == ("s", 1, "Never ship on Fridays.")
    assert (await treadle("sessions", "pin", "s", "1")).out == "Pinned: msg:1.\n"
    assert "Pins may take" in (await treadle("sessions", "pin", "s", "7", status=1)).err
    assert "Folded 6 messages into summary 1" in (await treadle("sessions", "compact", "s")).out
    await server.restart()
    treadle.env["TREADLE_SERVER"] = server.address
    await ask(server, "fifth", session="s")

    assert llm.asked[-1].texts == ["fourth", "OK.", "fifth"]
    assert llm.asked[-1].system.endswith("[Pinned messages:]\nmsg:1 user: Never ship on Fridays.")
    shown = (await treadle("sessions", "context", "s")).out
    assert re.search(r"L2 +█+·+ +\d+  summary 1\nL1 .* 4 messages", shown)
    assert re.search(r"msg:1-8 +folded into the summary", shown)
    assert (await treadle("sessions", "context", "s", "--at", "7", "--json")).json == llm.asked[
        2
    ].body
    replies = [entry["seq"] for entry in await journal(server, "s") if entry["kind"] == "reply"]
    assert (await context_of(server, "s", replies[-1]))[1] == llm.asked[-1].body

    assert (await treadle("sessions", "fork", "s", "early", "--at", "4")).out == "early\n"
    late = (await treadle("sessions", "fork", "s")).out.strip()
    assert (await context_of(server, late))[1] == (await context_of(server, "s"))[1]
    await server.client.loom.DeleteSession(session_pb2.DeleteSessionRequest(session_id="s"))
    await ask(server, "Another way", session="early")
    assert llm.asked[-1].texts[2:] == [words(200, "second"), "OK.", "Another way"]
    hits = (await treadle("sessions", "search", "friday", "--json")).json
    assert {hit["session_id"] for hit in hits} == {"early", late}

    rpcs, pb = server.client.sessions, sessions_pb2
    await rpcs.PinMessage(pb.PinMessageRequest(session_id=late, message=1, unpin=True))
    assert "Fridays" not in str((await context_of(server, late))[1])
    eve = [("x-user-id", "eve")]
    assert not (
        await rpcs.SearchSessions(pb.SearchSessionsRequest(query="friday"), metadata=eve)
    ).hits
    with refused("NOT_FOUND"):
        await rpcs.ForkSession(pb.ForkSessionRequest(session_id=late), metadata=eve)
    with refused("ALREADY_EXISTS"):
        await rpcs.ForkSession(pb.ForkSessionRequest(session_id=late, new_session_id="early"))
    with refused("NOT_FOUND", "no message 3"):
        await rpcs.PinMessage(pb.PinMessageRequest(session_id=late, message=3))
    with refused("NOT_FOUND", "no model reply"):
        await context_of(server, late, 999)


@pytest.mark.sqlite_only
@pytest.mark.parametrize("repeats", [1, 50_000])
async def test_a_purge_leaves_no_word_in_the_index(serve, model, repeats):
    server = await serve(one_agent())
    model.otherwise = "OK."
    for session, word in (("gone", "xylophon " * repeats), ("kept", "zeppelin")):
        await ask(server, word, session=session)
    await server.client.sessions.SearchSessions(sessions_pb2.SearchSessionsRequest(query="x"))

    await server.client.loom.DeleteSession(session_pb2.DeleteSessionRequest(session_id="gone"))

    with open_store(server) as database:
        everything = "\n".join(
            str(database.execute(f"SELECT * FROM {table}").fetchall())
            for (table,) in database.execute(
                "SELECT name FROM sqlite_master WHERE type = 'table'"
            ).fetchall()
        )
    assert "zeppelin" in everything and "ylophon" not in everything and "gone" not in everything


@given(st.text(st.characters(codec="utf-8"), min_size=1).map(lambda text: f"x{text}" * 30))
def test_pages_are_bounded_and_join_up_to_the_whole_text(text):
    size, read, offset = paging.PageSize(tokens=120, bytes=400, part_bytes=80), "", 0
    while offset is not None:
        page = paging.page(1, text, offset, 100, size)
        assert tokens.count(page) <= 120 and len(page.encode()) <= 400
        header, _, body = page.partition("\n")
        more = re.search(r"More at offset (\d+)", header)
        read, offset = read + body, more and int(more[1])
    assert read == text


@given(st.text(st.characters(codec="utf-8") | st.sampled_from('"*^:()-{}\\ ')))
def test_no_query_is_a_syntax_error_and_a_text_finds_itself(text):
    database = sqlite3.connect(":memory:")
    database.execute("CREATE VIRTUAL TABLE t USING fts5(text)")
    database.executemany("INSERT INTO t VALUES (?)", zip(passages.passages(f"needle {text}")))
    expression = " OR ".join(passages.match_terms(f"needle {text}"))
    assert database.execute("SELECT 1 FROM t(?)", (expression,)).fetchall()


@pytest.mark.parametrize(
    "text",
    [
        '[{"a": 1}, {"a": 2, "b": {"c": 1}}]',
        '{"total": 2, "items": [{"a": 1}, {"a": 2}]}',
        '{"columns": [{"name": "a"}, "A"], "rows": [[1], [2, 3, 4]]}',
        '{"a": 1}\n{"a": 2}\n',
        '\ufeffa;b\r\n1;"x;y"\r\n2;007\r\n',
    ],
)
def test_whatever_is_tabular_is_a_table(text):
    assert table_query.answer(text, "SELECT sum(a) s FROM results", 100)["lines"] == [
        '["s"]',
        "[3]",
    ]


def test_other_text_is_a_table_of_lines_and_sql_only_reads(tmp_path):
    sql = "SELECT line FROM results, json_each('[\"b\"]') WHERE text = value"
    assert table_query.answer("a\nb\n", sql, 100)["lines"][1:] == ["[1]"]
    for sql in (
        f"ATTACH '{tmp_path}/x' AS x",
        f"VACUUM INTO '{tmp_path}/x'",
        "PRAGMA table_info(results)",
        "SELECT load_extension('x')",
        "SELECT 1; DROP TABLE results",
    ):
        assert "error" in table_query.answer("a", sql, 100), sql
    assert list(tmp_path.iterdir()) == []
