"""What SQL must pass before a database sees it. A read-only connection stands behind this."""

import logging
import re
from collections.abc import Iterator
from itertools import pairwise

from msgspec import Struct
from sqlglot import Dialect, exp
from sqlglot.errors import ParseError, SqlglotError
from sqlglot.optimizer.normalize_identifiers import normalize_identifiers
from sqlglot.tokenizer_core import Token, TokenType

from treadle.core.text import shorten
from treadle.core.tool import ToolError

logging.getLogger("sqlglot").setLevel(logging.CRITICAL)  # its warnings quote the SQL

MAX_CHARACTERS = 50_000
_EXPLAIN = re.compile(r"\s*explain(\s+query\s+plan)?\s+", re.IGNORECASE)
_READS = (exp.Query, exp.Values, exp.Pivot, exp.Summarize)
_WRITES = (exp.Insert, exp.Update, exp.Delete, exp.Merge)
# They reach files or the network, run SQL that is given as text, wait, or outlast the transaction.
_FUNCTIONS = {
    "sqlite": r"load_extension|readfile|writefile|edit|fts3_tokenizer|pragma_\w+",
    "postgres": r"pg_(?!typeof$|size_pretty$|\w+_size$)\w+|dblink\w*|\w+_to_xml\w*|set_config"
    r"|lo_(import|export|open|creat|create|unlink|get|put|from_bytea)|loread|lowrite"
    r"|current_setting|setval|ts_stat|ts_rewrite|crosstab\d?|connectby|xpath_table"
    r"|http(_(get|post|put|patch|delete|head))?|(brin|gin)_(summarize|desummarize|clean)_\w+",
    "mysql": r"load_file|sleep|benchmark|get_lock|release_lock|release_all_locks|sys_exec|sys_eval"
    r"|(master|source)_(pos|gtid)_wait|wait_for_executed_gtid_set|setval",
    "duckdb": r"(read|parquet|duckdb|pragma)_\w+|\w+_scan|glob|sniff_csv|query|query_table|getenv"
    r"|json_execute_serialized_sql|json_serialize_plan|current_setting|sleep_ms|write_log",
}
_DUCKDB_TABLE_FUNCTIONS = {"range", "generate_series", "unnest", "json_each", "json_tree"}
# They hold credentials, the paths of files, or other people's queries.
_PRIVATE_TABLES = {
    "sqlite": r".*\.(pragma_\w+|sqlite_dbpage|sqlite_stmt)",
    "postgres": r".*\.(_?pg_(authid|shadow|user_mappings?|subscription|settings|file_settings"
    r"|hba_file_rules|largeobject|stat_activity|stat_statements)|user_mapping_options)",
    "mysql": r"(mysql|performance_schema|sys)\..*|information_schema\.(processlist|innodb_trx)",
    "duckdb": r".*\.((duckdb|pragma|pg|sqlite)_\w+)|information_schema\.views",
}


class Refused(ToolError):
    def __init__(self, why: str) -> None:
        super().__init__(f"query_refused: {why} Nothing ran.")
        self.why = why


class Reference(Struct, frozen=True):
    schema: str  # empty if the statement names none
    name: str


class Statement(Struct, frozen=True):
    pieces: tuple[str, ...]  # its text without comments, cut at each parameter
    tables: tuple[Reference, ...]


def check(sql: str, dialect: str, *, write: bool = False, parameters: int = 0) -> Statement:
    """Blocks. Raises Refused."""
    if len(sql) > MAX_CHARACTERS or "\0" in sql:
        raise Refused(f"SQL must be text of at most {MAX_CHARACTERS:,} characters.")
    explain = None if write else _EXPLAIN.match(sql)
    sql = sql[explain.end() :] if explain else sql
    tokens, tree = _parse(sql, dialect)
    _check_kind(tree, write)
    _check_functions(tokens, tree, dialect)
    tables = tuple(dict.fromkeys(_references(tree, dialect)))
    for table in tables:
        if re.fullmatch(_PRIVATE_TABLES[dialect], f"{table.schema}.{table.name}".lower()):
            raise Refused(f'the system table "{table.name}" is not available.')
    first, *rest = _pieces(sql, tokens, dialect, parameters)
    return Statement(((explain[0] if explain else "") + first, *rest), tables)


def _parse(sql: str, dialect: str) -> tuple[list[Token], exp.Expr]:
    grammar = Dialect.get_or_raise(dialect)
    try:
        tokens = grammar.tokenize(sql)
        parsed = grammar.parser().parse(tokens, sql)
        trees = [tree for tree in parsed if tree and not isinstance(tree, exp.Semicolon)]
        trees = [normalize_identifiers(tree, dialect=grammar) for tree in trees]
    except ParseError as error:
        near = shorten(error.errors[0].get("highlight") or "", 40) if error.errors else ""
        raise Refused(f'this is not {dialect} SQL that can be checked, near "{near}".') from None
    except RecursionError:
        raise Refused("the SQL is nested too deeply.") from None
    except (SqlglotError, ValueError, LookupError, TypeError, AttributeError):
        raise Refused("the SQL cannot be read. Is a quote or a comment left open?") from None
    if len(trees) != 1:
        raise Refused(f"send exactly one statement, not {len(trees)}.")
    if re.search(r'\bu&"', sql, re.IGNORECASE):
        raise Refused("write names without Unicode escapes.")
    return [token for token in tokens if token.token_type != TokenType.SEMICOLON], trees[0]


def _check_kind(tree: exp.Expr, write: bool) -> None:
    if write and not isinstance(tree, _WRITES):
        raise Refused("this tool takes one INSERT, UPDATE, DELETE or MERGE.")
    if not write and not isinstance(tree, _READS):
        raise Refused("this tool only reads, so send a SELECT.")
    for node in tree.walk():
        if isinstance(node, exp.DDL | exp.Command | exp.Drop | exp.Show) and not write:
            raise Refused("this tool only reads, and the query holds another kind of statement.")
        if isinstance(node, _WRITES) and not write:
            raise Refused("this tool only reads, and part of the query changes data.")
        if isinstance(node, exp.Into):
            raise Refused("SELECT INTO writes. Leave out INTO.")
        if isinstance(node, exp.Lock) and not write:
            raise Refused("a query may not lock rows. Leave out FOR UPDATE or FOR SHARE.")
        if isinstance(node, exp.Hint):
            raise Refused("optimizer hints can lift limits. Leave them out.")
        if isinstance(node, exp.PropertyEQ) and isinstance(node.this, exp.Parameter):
            raise Refused("a query may not set variables.")


def _check_functions(tokens: list[Token], tree: exp.Expr, dialect: str) -> None:
    """By their tokens, since the parser renames some functions."""
    called = [name for name, after in pairwise(tokens) if after.token_type == TokenType.L_PAREN]
    if dialect == "postgres":  # where (x).f means f(x)
        tables = {table.this.meta.get("start") for table in tree.find_all(exp.Table) if table.this}
        called += [
            name
            for dot, name in pairwise(tokens)
            if dot.token_type == TokenType.DOT and name.start not in tables
        ]
    for name in (token.text.lower() for token in called):
        if re.fullmatch(_FUNCTIONS[dialect], name):
            raise Refused(f"the function {name} is not allowed.")
    for table in tree.find_all(exp.Table, exp.Lateral) if dialect == "duckdb" else ():
        function = table.this.expression if isinstance(table.this, exp.Dot) else table.this
        if isinstance(function, exp.Anonymous) and (
            function.name.lower() not in _DUCKDB_TABLE_FUNCTIONS
        ):
            raise Refused(f"the function {function.name[:64]} is not allowed. Select from a table.")


def _references(tree: exp.Expr, dialect: str) -> Iterator[Reference]:
    for table in tree.find_all(exp.Table):
        if not isinstance(table.this, exp.Func) and table.name and not _names_a_cte(table):
            yield Reference(".".join(filter(None, (table.catalog, table.db))), table.name)
    for test in tree.find_all(exp.In) if dialect == "sqlite" else ():
        if field := test.args.get("field"):  # there "x IN t" reads the table t
            yield Reference(field.text("table"), field.name)


def _names_a_cte(table: exp.Table) -> bool:
    """A table of the same name is meant wherever the CTE is not in scope."""
    if table.db or isinstance(table.find_ancestor(exp.Query, *_WRITES), _WRITES):
        return False
    path: list[exp.Expr] = [table]
    while parent := path[-1].parent:
        path.append(parent)
    above = set(map(id, path))
    for node in path:
        clause = next(
            (each for each in node.iter_expressions() if isinstance(each, exp.With)), None
        )
        for cte in clause.expressions if clause else ():
            if id(cte) not in above:
                if cte.alias == table.name:
                    return True
                continue
            repeats = isinstance(cte.this, exp.Union) and id(cte.this.expression) in above
            if clause and clause.recursive and repeats and cte.alias == table.name:
                return True
            break
    return False


def _pieces(sql: str, tokens: list[Token], dialect: str, parameters: int) -> list[str]:
    """Comments are dropped, since MySQL runs some and no two databases end them alike."""
    numbered = dialect in ("postgres", "duckdb") and any(
        token.text == "$" and token.token_type == TokenType.PARAMETER for token in tokens
    )
    # Without parameters, a ? is PostgreSQL's operator on JSON.
    counts = not numbered and (parameters > 0 or dialect != "postgres")
    pieces, position = [""], tokens[0].start
    for token in tokens:
        gap, text = sql[position : token.start], sql[max(position, token.start) : token.end + 1]
        pieces[-1] += " " if gap.strip() else gap
        if counts and text in ("?", "?::"):
            pieces.append(text[1:])
        else:
            pieces[-1] += text
        position = max(position, token.end + 1)
    if counts and len(pieces) - 1 != parameters:
        raise Refused(f'the SQL has {len(pieces) - 1} "?", but params has {parameters} values.')
    return pieces
