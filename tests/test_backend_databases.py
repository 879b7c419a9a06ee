"""SQLite and DuckDB."""

import asyncio
import csv
import json
import os
import re
import sqlite3
import sys
import threading
from collections import Counter
from contextlib import closing

import duckdb
import pytest
from backend_support import SHOP, SLOW, Tools, check_reading, check_writing, results, survey
from support import ROOT, agent_file, weave

from treadle.core.tool import ToolContext
from treadle.spec.backend import DatabaseSpec, DataFileSpec
from treadle.testing import call, eventually
from treadle.tools.backends.sql import opening
from treadle.tools.backends.sql.duck import Duck
from treadle.tools.backends.sql.sqlite import Sqlite

HIDING = {"schema_discovery": {"exclude_tables": ["sal*"]}}


def make_shop(path, kind="sqlite"):
    with closing((sqlite3 if kind == "sqlite" else duckdb).connect(path)) as db:
        for sql in SHOP:
            db.execute(sql)
        db.commit()
    return path


@pytest.mark.parametrize("kind", ["sqlite", "duckdb"])
async def test_reading(tmp_path, kind):
    make_shop(tmp_path / "my shop#1.db", kind)
    await check_reading(Tools(tmp_path, kind, dsn="my shop#1.db", **HIDING))


async def test_writing_needs_its_key(tmp_path):
    make_shop(tmp_path / "shop.db")
    assert "execute_statement" not in Tools(tmp_path, "sqlite", dsn="shop.db").tools
    tools = Tools(tmp_path, "sqlite", dsn="file:shop.db", allow_writes=True, **HIDING)

    await check_writing(tools)

    done = await tools.text("execute_statement", sql="DELETE FROM orders WHERE id = 3 RETURNING id")
    assert json.loads(done) == {"rows_changed": 1, "columns": ["id"], "rows": [[3]]}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sqlite", "duckdb"])
async def test_a_slow_or_cancelled_query_stops_and_frees_its_connection(tmp_path, kind):
    make_shop(tmp_path / "shop.db", kind)
    tools = Tools(tmp_path, kind, dsn="shop.db", max_connections=1, query_timeout_seconds=1)
    before = set(threading.enumerate())

    assert (await tools.query(SLOW)).startswith("ToolError timeout")
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(tools.query(SLOW), 0.3)

    await eventually(lambda: set(threading.enumerate()) <= before)
    assert await tools.select("SELECT 1") == [[1]]


async def test_odd_values_and_large_results(tmp_path):
    make_shop(tmp_path / "shop.db")
    lite = Tools(tmp_path, "sqlite", dsn="shop.db", max_bytes=1000)
    duck = Tools(tmp_path, "duckdb", dsn=":memory:")

    assert await lite.select("SELECT x'00ff', CAST(x'61ff' AS TEXT), 9e999") == [
        ["0x00ff", "a�", "inf"]
    ]
    assert "query_failed" in await lite.query("SELECT ?", 2**70)
    assert "too big" in await lite.query("SELECT zeroblob(900000000)")
    cut = await lite.query("SELECT hex(zeroblob(300)) FROM orders")
    assert len(cut) <= 1000 and len(json.loads(cut)["rows"]) == 1 and "max_bytes" in cut
    assert await duck.select(
        "SELECT [1.5], {a: DATE '2025-01-02'}, 'nan'::DOUBLE, 2::HUGEINT << 99"
    ) == [[[1.5], {"a": "2025-01-02"}, "nan", 2**100]]


def test_without_the_guardrails_a_connection_still_only_reads_its_own_files(tmp_path):
    shop, other = make_shop(tmp_path / "shop.db"), make_shop(tmp_path / "other.db")
    named, unnamed = tmp_path / "named.csv", tmp_path / "unnamed.csv"
    for file in (named, unnamed):
        file.write_text("a\n1\n")
    database, files = make_shop(tmp_path / "d.db", "duckdb"), {DataFileSpec(path="n.csv"): [named]}
    reaching = [f"ATTACH '{other}' AS other", f"VACUUM INTO '{tmp_path}/copy.db'"]
    cases = [
        (lambda: Sqlite(shop, DatabaseSpec(), True), reaching),
        (
            lambda: Sqlite(shop, DatabaseSpec(), False),
            [*reaching, "DELETE FROM salaries", "PRAGMA query_only = 0"],
        ),
        (
            lambda: Duck(database, files, DatabaseSpec()),
            [
                *("DELETE FROM salaries", "SET enable_external_access = true", f"FROM '{unnamed}'"),
                *(
                    reaching[0],
                    f"COPY orders TO '{tmp_path}/copy.csv'",
                    f"FROM glob('{tmp_path}/*')",
                ),
            ],
        ),
    ]
    for connect, statements in cases:
        for sql in statements:
            with closing(connect()) as connection:
                connection.begin()
                with pytest.raises(connection.errors):
                    list(connection.execute([sql], ()).rows)
    assert not list(tmp_path.glob("copy*"))


async def test_the_servers_own_store_is_never_opened(tmp_path):
    (tmp_path / ".treadle").mkdir()
    store = make_shop(tmp_path / ".treadle" / "treadle.db")
    os.link(store, tmp_path / "hard.db")
    for dsn in (".treadle/treadle.db", "hard.db"):
        found = survey(tmp_path, agent_file(backend={"type": "sqlite", "config": {"dsn": dsn}}))
        assert "private to the server" in str(found.rejections[0].problems[0])

    tools = Tools(tmp_path, "sqlite", dsn="later.db")
    assert "does not exist" in tools.warnings[0] and "does not exist" in await tools.query(
        "SELECT 1"
    )
    (tmp_path / "later.db").symlink_to(store)
    assert "private to the server" in await tools.text("list_tables")


async def test_files_views_and_the_tools_that_need_no_sql(tmp_path):
    (tmp_path / "parts").mkdir()
    for n in (1, 2):
        duckdb.connect().execute(f"COPY (SELECT {n} AS n) TO '{tmp_path}/parts/{n}.parquet'")
    (tmp_path / "Staff [1].csv").write_text(
        "id,full name,team,pay\n7,Ann Lee,red,10\n8,Bo Lee,red,30\n9,Cy 5%,,50\n"
    )
    files = [{"path": "Staff [1].csv", "name": "staff"}, {"path": "parts/*.parquet"}]
    tools = Tools(tmp_path, "duckdb", files=files)

    async def ids(name, **arguments):
        return [row[0] for row in await tools.rows(name, table="staff", **arguments)]

    assert await tools.select("SELECT sum(n) FROM parts") == [[3]]
    rich = [{"column": "PAY", "op": ">", "value": "10"}]
    assert await ids("filter_rows", where=rich, order_by="pay", descending=True) == [9, 8]
    assert await ids("filter_rows", where=[{"column": "team", "value": None}]) == [9]
    assert await ids("filter_rows", where=[{"column": "team", "value": 1}]) == []
    assert await ids("filter_rows", order_by="id", limit=1, offset=1) == [8]
    assert await ids("search_rows", text="RED lee") == [7, 8]
    assert await ids("search_rows", text="%") == [9]
    assert await ids("get_row", id="8") == [8]
    assert await ids("table_stats") == ["id", "full name", "team", "pay"]
    assert await tools.rows("table_stats", table="staff", column="pay", group_by="team") == [
        ["red", 2, 40, 20, 10, 30],
        [None, 1, 50, 50, 50, 50],
    ]
    assert "unknown_column" in await tools.text("filter_rows", table="staff", order_by='id"; --')

    views = {"names": 'SELECT "full name" FROM staff'}
    only = {"include_tables": ["names"]}
    narrow = Tools(tmp_path, "duckdb", files=files, views=views, schema_discovery=only)
    assert await narrow.rows("list_tables") == [["names", "view"]]
    assert await narrow.select("SELECT count(*) FROM names") == [[3]]
    for source in ("staff", "temp.main.staff", f"'{tmp_path}/parts/1.parquet'"):
        assert "there is no table" in await narrow.query(f"SELECT * FROM {source}")


@pytest.mark.parametrize(
    ("data", "keys", "note"),
    [
        ("Report,,\n\nwho,day,n\nZoë,2025-02-01,1.5\n,,\n  \n#2,,2\n".encode(), {}, ""),
        ("sep=;\r\nwho;day;n\r\nZoë;2025-02-01;1.5\n#2;;2\n".encode("cp1252"), {}, ""),
        ("who\tday\tn\r\nZoë\t2025-02-01\t1.5\r\n#2\t\t2\r\n".encode("utf-16"), {}, ""),
        (
            "who;day;n\nZoë;01.02.2025;1,5\n#2;NA;2\n".encode("utf-8-sig"),
            {"date_format": "%d.%m.%Y", "decimal_separator": ",", "null_values": ["NA"]},
            "",
        ),
        (b"who;day;n\nAl;2025-02-01;1,5\n", {}, "set decimal_separator"),
        (b"who,day,n\nAl,01/02/2025,1\n", {}, "set date_format"),
        (b"who,day,n\nAl,2025-02-01,1\nTotal,,1\n", {}, "looks like a total"),
        ('who, day, n\nZoë, 2025-02-01, 1.5\n"#2, b", , 2\n'.encode(), {}, ""),
        (b"who,day,n\nAl,,9\nBo,,10\nCy,,n/a\n", {}, "use TRY_CAST"),
        ("who,day,n\n€,,1\n".encode("cp1252"), {}, "Save it as CSV UTF-8"),
        ("\ufeffwho,day,n\nAl,,1\n".encode("utf-16-be"), {}, "Save it as CSV UTF-8"),
    ],
    ids=[
        "title",
        "windows",
        "utf-16",
        "told",
        "comma",
        "date",
        "total",
        "spaced",
        "mixed",
        "euro",
        "be",
    ],
)
async def test_a_csv_is_read_as_people_save_it_or_its_doubts_are_told(tmp_path, data, keys, note):
    (tmp_path / "t.csv").write_bytes(data)
    tools = Tools(tmp_path, "duckdb", files=[{"path": "t.csv", **keys}])

    said = await tools.query("SELECT count(*), max(who), max(day), sum(n) FROM t")

    if note:
        assert note in said
    else:
        assert '"rows":[[2,"Zoë","2025-02-01",3.5]]' in said and "note" not in said


async def test_spaces_around_the_cells_of_a_csv_change_no_value(tmp_path):
    for text in ("n, who\n9, Al\n10, Bo\n", "n,who\n9,Al\n   \n10,Bo\n"):
        (tmp_path / "t.csv").write_text(text)
        tools = Tools(tmp_path, "duckdb", dsn="t.csv")
        assert await tools.select("FROM t ORDER BY n") == [[9, "Al"], [10, "Bo"]]


async def test_a_word_far_down_a_column_of_numbers_is_named_with_its_fix(tmp_path):
    (tmp_path / "t.csv").write_text("n\n" + "1\n" * 50_000 + "oops\n")

    said = await Tools(tmp_path, "duckdb", dsn="t.csv").query("SELECT sum(n) FROM t")

    assert "Line: 50002" in said and "null_values" in said and "Override" not in said
    told = Tools(tmp_path, "duckdb", files=[{"path": "t.csv", "null_values": ["oops"]}])
    assert await told.select("SELECT sum(n) FROM t") == [[50_000]]


async def test_the_analyst_answers_from_its_csv():
    (built,) = survey(ROOT, (ROOT / "agents" / "analyst.yaml").read_text()).built.values()
    revenue = Counter()
    for row in csv.DictReader((ROOT / "data" / "sales.csv").read_text().splitlines()):
        revenue[row["region"]] += float(row["revenue"])
    sql = "SELECT region, sum(revenue) FROM sales GROUP BY 1 ORDER BY 2 DESC LIMIT 1"

    asking = built.agent.stock.fixed["execute_query"].prepare({"sql": sql})
    result = json.loads(await asking.run(ToolContext("u", "s", "c", "analyst")))

    ((region, total),) = revenue.most_common(1)
    assert result["rows"] == [[region, pytest.approx(total)]] and "note" not in result


async def test_a_missing_extra_is_a_warning_with_the_command(tmp_path, monkeypatch):
    monkeypatch.setattr(opening, "find_spec", lambda name: None)
    monkeypatch.setitem(sys.modules, "treadle.tools.backends.sql.duck", None)

    (built,) = survey(ROOT, (ROOT / "agents" / "analyst.yaml").read_text()).built.values()

    assert ["pip install '.[data]'" in str(each) for each in built.warnings] == [True]
    assert "pip install '.[data]'" in await Tools(tmp_path, "duckdb", dsn=":memory:").query(
        "FROM t"
    )


@pytest.mark.slow
async def test_agents_query_and_their_backend_file_reloads(serve, model, tmp_path):
    shop = make_shop(tmp_path / "shop.db")
    backend = "kind: Backend\nname: shop\ntype: sqlite\ndatabase:\n  dsn: ${SHOP}\n"
    checked = "health_check: {interval_seconds: 1, query: SELECT * FROM orders}\n"
    files = {path: (ROOT / path).read_text() for path in ("agents/analyst.yaml", "data/sales.csv")}
    files["agents/a.yaml"] = agent_file("shop", backend_path="backends/shop.yaml")
    server = await serve(files, env={"SHOP": str(shop)})

    async def status():
        return str((await server.agents())["shop"])

    def count_it(request):
        number = int(re.search(r"message_id\D+(\d+)", request.texts[-1])[1])
        sql = "SELECT count(DISTINCT region) FROM results"
        return call("query_tool_result", {"message_id": number, "sql": sql})

    large = "SELECT region, repeat(product, 100) FROM sales"
    model.will(call("execute_query", {"sql": large}), count_it, "Four.")
    await weave(server, "How many regions?", agent_id="analyst")
    assert "[4]" in model.requests[-1].texts[-1]

    assert "no such backend file" in await status()
    await server.save("backends/shop.yaml", backend + checked)
    asked = ("execute_query", {"sql": "SELECT name FROM salaries"})
    assert await results(server, model, "shop", asked) == ['{"columns":["name"],"rows":[["boss"]]}']

    async def is_healthy(wanted):
        return ("health check" not in await status()) == wanted

    shop.rename(tmp_path / "away.db")
    await eventually(lambda: is_healthy(False))
    assert str(shop) not in await status()
    (tmp_path / "away.db").rename(shop)
    await eventually(lambda: is_healthy(True))

    await server.save("backends/shop.yaml", backend + "schema_discovery: {exclude_tables: [sal*]}")
    await server.save("backends/shop.yaml", backend + "max_rows: many\n")
    assert "backends/shop.yaml:6: " in await status()
    assert "there is no table" in (await results(server, model, "shop", asked))[0]
    assert "salaries" not in server.log and str(shop) not in server.log
