"""A backend's tools, built as the server builds them and called without a model."""

import json

from support import agent_file, weave

from treadle.app import make_compiler, make_toolbox
from treadle.core.tool import ToolContext, ToolError
from treadle.providers.selection import Providers
from treadle.registry.folder import read_bounded
from treadle.registry.live_settings import LiveSettings
from treadle.spec.settings import load_settings
from treadle.testing import Reply, call

SHOP = [
    "CREATE TABLE customers (id INTEGER PRIMARY KEY, name VARCHAR(50) NOT NULL)",
    "CREATE TABLE orders (id INTEGER PRIMARY KEY, customer INTEGER, total DECIMAL(8, 2), day DATE,"
    " FOREIGN KEY (customer) REFERENCES customers (id))",
    "CREATE TABLE salaries (name VARCHAR(50), pay INTEGER)",
    "INSERT INTO customers VALUES (1, 'Zoë'), (2, 'O''Neil 100%')",
    "INSERT INTO orders VALUES (1, 1, 9.5, '2025-01-02'), (2, 1, 20.25, NULL), (3, 2, 1, NULL)",
    "INSERT INTO salaries VALUES ('boss', 777777)",
]
TEN = "(" + " UNION ALL ".join(f"SELECT {n} AS n" for n in range(10)) + ")"
COPIES = [f"{TEN} t{n}" for n in range(12)]
MILLION = f"SELECT t0.n FROM {', '.join(COPIES[:6])}"
SLOW = f"SELECT max({' + '.join(f't{n}.n' for n in range(12))}) FROM {', '.join(COPIES)}"


def compiler_for(root, **environ):
    environ["OPENAI_BASE_URL"] = "http://127.0.0.1:1/v1"  # never called
    settings = load_settings(root, environ=environ)
    providers = Providers(settings.spec, environ, root)
    compiler = make_compiler(settings, providers, make_toolbox(LiveSettings(settings), None))
    return compiler, lambda path: read_bounded(f"{root}/{path}", 2**21)


def survey(root, text, **environ):
    compiler, look = compiler_for(root, **environ)
    file = "agents/a.yaml"
    return compiler.survey(
        {file: text.encode()}, lambda path: text.encode() if path == file else look(path)
    )


class Tools:
    def __init__(self, root, kind, environ=None, **config):
        found = survey(root, agent_file(backend={"type": kind, "config": config}), **environ or {})
        assert found.rejections == []
        (built,) = found.built.values()
        self.tools, self.warnings = built.agent.stock.fixed, list(map(str, built.warnings))

    async def text(self, name, /, **arguments):
        """An error comes back as its class and its message."""
        try:
            return await self.tools[name].prepare(arguments).run(ToolContext("u", "s", "c", "a"))
        except ToolError as error:
            return f"{type(error).__name__} {error}"

    async def rows(self, name, /, **arguments):
        text = await self.text(name, **arguments)
        assert text.startswith("{"), text
        return json.loads(text)["rows"]

    def query(self, sql, *params):
        return self.text("execute_query", sql=sql, params=params)

    def select(self, sql, *params):
        return self.rows("execute_query", sql=sql, params=params)


async def results(server, model, agent, *calls):
    """What the model reads after making these calls, each a name and its arguments."""
    model.will(Reply(calls=[call(*each) for each in calls]), "Done.")
    await weave(server, "Go.", agent_id=agent)
    return [each["content"] for each in model.requests[-1].messages if each["role"] == "tool"]


async def check_reading(tools):
    """What every database does alike, with SHOP in it and salaries excluded."""
    assert await tools.rows("list_tables") == [["customers", "table"], ["orders", "table"]]
    columns = await tools.rows("describe_table", table="Orders")
    assert [row[0] for row in columns] == ["id", "customer", "total", "day"]
    assert columns[0][2:] == [False, "primary"] and columns[3][2:] == [True, None]
    assert await tools.select(
        "SELECT c.name, o.total, o.day -- why?\nFROM orders o JOIN customers c ON c.id = o.customer "
        "WHERE o.id = ? AND c.name LIKE 'Z%' AND c.name <> '?';",
        1,
    ) == [["Zoë", 9.5, "2025-01-02"]]
    assert await tools.select("SELECT id FROM customers WHERE name = ?", "O'Neil 100%") == [[2]]
    assert await tools.select("SELECT id FROM customers WHERE name = ?", "' OR ''='") == []
    assert await tools.select("WITH salaries AS (SELECT 7 % 4 AS n) SELECT n FROM salaries") == [
        [3]
    ]
    assert await tools.query("SELECT id FROM orders WHERE id < 0") == '{"columns":["id"],"rows":[]}'
    assert await tools.select("EXPLAIN SELECT * FROM orders")
    assert (await tools.query("SELECT nothing_here FROM orders")).startswith(
        "ToolError query_failed"
    )

    for sql in (
        "SELECT * FROM salaries",
        "SELECT (SELECT max(pay) FROM SALARIES) FROM orders",
        "WITH salaries AS (SELECT * FROM salaries) SELECT * FROM salaries",
        "SELECT * FROM information_schema.columns",
    ):
        assert "there is no table" in await tools.query(sql), sql
    assert "unknown_table" in await tools.text("describe_table", table="salaries")
    assert 'Did you mean "orders"' in await tools.text("describe_table", table="order")

    many = json.loads(await tools.query(MILLION))
    assert len(many["rows"]) == 1000 and "first 1000 rows" in many["truncated"]
    assert await tools.select("SELECT count(*) FROM orders") == [[3]]


async def check_writing(tools):
    def write(sql, *params):
        return tools.text("execute_statement", sql=sql, params=params)

    assert not tools.tools["execute_statement"].contract.is_repeatable
    assert await write("INSERT INTO customers VALUES (?, ?)", 3, "Al") == '{"rows_changed":1}'
    assert "query_failed" in await write("INSERT INTO customers VALUES (4, 'Bo'), (3, 'Twice')")
    assert "query_refused" in await write("DROP TABLE orders")
    assert "query_refused" in await write("WITH salaries AS (SELECT 1) DELETE FROM salaries")
    assert "query_refused" in await tools.query("DELETE FROM customers WHERE id = 3")
    assert await write("DELETE FROM customers WHERE id > 2") == '{"rows_changed":1}'
