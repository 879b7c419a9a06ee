"""Whatever a file holds, it is built or refused in our words. FUZZ=50 tries 50 times as many."""

import errno
import json
import os
import random
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from treadle.app import make_compiler, make_toolbox
from treadle.providers.selection import Providers
from treadle.registry.folder import is_definition, listing_of
from treadle.registry.live_settings import LiveSettings
from treadle.spec.agent import AgentSpec
from treadle.spec.backend import BackendConfig, BackendFileSpec, BackendSpec
from treadle.spec.conform import is_spec, keys_of
from treadle.spec.coordinator import CoordinatorSpec
from treadle.spec.problems import Place, Report, SpecError
from treadle.spec.schedule import ScheduleSpec
from treadle.spec.server import ServerSpec
from treadle.spec.settings import load_settings
from treadle.spec.skills import SkillSpec
from treadle.spec.templates import ParameterSpec
from treadle.spec.tree import Text
from treadle.spec.variables import Expansion, Variables
from treadle.spec.workflow import TYPES
from treadle.teams.mermaid import mermaid

few = settings(max_examples=25 * int(os.environ.get("FUZZ", 1)))
STEP = 1 if "FUZZ" in os.environ else 4  # through the sweeps
chances = st.integers(0, 2**32).map(random.Random)
ENVIRON = {"OPENAI_BASE_URL": "http://127.0.0.1:1/v1", "A": "${A}"}  # never called
EXAMPLES = Path(__file__).parents[1]
ODD = [
    *(None, True, 0, -1, 2**31, 10**30, 1e308, 1e-320, [], [None], [[]], {}, {"": None}, ["a", 1]),
    *("", " ", ".", "..", "/", "*", "[", "(", "\\", "\0", "a\0", "\n", "²", "İ", "😀", "~nobody"),
    *("nan", "9" * 5000, "a" * 300, "${A}", "${UNSET}", "$${", "{{a}}", "{{", "%s", "{0}", "{a"),
    *("http://[", "http://a:b", "a/", "/b", "a:b", "a.py:f", "(?P<", "(" * 500, "a{9999999999}"),
    *({"type": "object", "$ref": "#"}, {"$ref": 1}, {"type": {}}, {"pattern": "("}, {"$id": "//["}),
]
PLAIN = {"expect": {"contains": "a"}, "kind": "ask", "input": "1", "output": 1}
USUAL = {
    int: [1, 2, 100, 3000],
    float: [0.5, 1],
    bool: [True, False],
    str: ["a", "a", "b", "c"],
    "provider": ["openai", "ollama", "anthropic", "bedrock", "azure-openai"],
    "builtin": "file_read http_request web_search shell_execute task_board manage_skills".split(),
    "type": "sqlite postgres mysql duckdb rest graphql file mcp int".split(),
    "cron": ["@daily", "@every 1m", "*/0 * * * *", "0 0 L * 5#6", "² * * * *", "0 0 LW 2 1L"],
    **{key: ["http://127.0.0.1:1/v1"] for key in ("base_url", "endpoint", "url")},
}


def value_for(wanted, name, chance):
    """Mostly one that fits, so that what lies behind the first checks is reached too."""
    origin, arguments = get_origin(wanted), get_args(wanted)
    if chance.random() < (0.02 if is_spec(wanted) or origin is tuple else 0.2) or wanted is Any:
        return chance.choice(ODD)
    if is_spec(wanted):
        return block_for(wanted, chance)
    if origin is Literal:
        return chance.choice(arguments)
    if origin is tuple:
        return [value_for(arguments[0], name, chance) for _ in range(chance.randint(1, 2))]
    if origin is dict:
        return {"a": value_for(arguments[1], name, chance)}
    if arguments:  # annotated
        return value_for(arguments[0], name, chance)
    return chance.choice(USUAL.get(name, USUAL[str]) if wanted is str else USUAL[wanted])


def block_for(model, chance, *always):
    keys = keys_of(model)
    needed = [name for name, field in model.model_fields.items() if field.is_required()]
    chosen = [*needed, *always, *chance.choices(list(keys), k=chance.randint(1, 3))]
    return {name: value_for(keys[name].type, name, chance) for name in chosen}


@pytest.fixture(scope="module")
def survey():
    found = load_settings(Path("/nonexistent"), environ=ENVIRON)
    providers = Providers(found.spec, ENVIRON, found.root)
    compiler = make_compiler(found, providers, make_toolbox(LiveSettings(found), None))

    def survey(files):
        files = {
            path: each if isinstance(each, bytes) else json.dumps(each, ensure_ascii=False).encode()
            for path, each in files.items()
        }

        def look(path):
            return listing_of(path, files) if path.endswith("/") else files.get(path, errno.ENOENT)

        found = compiler.survey({path: files[path] for path in filter(is_definition, files)}, look)
        said = "\n".join(map(str, found.problems())).encode()
        assert b"a bug in Treadle" not in said, files
        assert found.built or said or found.skills.items or found.patterns.items
        return found

    return survey


def document(kind, spec, name="w", **keys):
    return {"apiVersion": "loom/v1", "kind": kind, "metadata": {"name": name}, "spec": spec, **keys}


@few
@given(chances)
def test_any_agent(survey, chance):
    survey({"agents/a.yaml": document("Agent", block_for(AgentSpec, chance), "a")})


def each_key_odd(model, seen):
    """Blocks in which one key, at any depth, has one odd value of its type."""
    needed = [name for name, field in model.model_fields.items() if field.is_required()]
    plain = {name: PLAIN.get(name, "a") for name in needed}
    seen.add(model)
    for name, key in keys_of(model).items():
        is_list = get_origin(key.type) is tuple
        wanted = get_args(key.type)[0] if is_list else key.type
        if key.no_effect or wanted in seen:
            continue
        if is_spec(wanted):
            values = each_key_odd(wanted, seen)
        elif get_origin(wanted) is dict:
            values = [each if isinstance(each, dict) else {"a": each} for each in ODD]
        else:
            kinds = (int, float) if wanted in (int, float) else str if wanted is str else ()
            values = [each for each in ODD if isinstance(each, kinds)]
        yield from (plain | {name: [value] if is_list else value} for value in values)


@pytest.mark.slow
def test_every_key_of_an_agent_with_odd_values(survey):
    for spec in list(each_key_odd(AgentSpec, {BackendSpec}))[::STEP]:
        survey({"agents/a.yaml": {"agent": spec}})


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sqlite", "mysql", "duckdb", "file", "rest", "graphql", "mcp"])
def test_every_key_of_a_backend_with_odd_values(survey, kind):
    url = ENVIRON["OPENAI_BASE_URL"]
    needed = {"rest": {"base_url": url}, "graphql": {"endpoint": url}, "mysql": {"dsn": "/a"}}
    used = {"dsn", "files", "views", "ssl_cert_path"}
    if kind in ("rest", "graphql", "mcp"):
        used = {"mcp"} if kind == "mcp" else {"health_check", "auth", "headers", *needed[kind]}
    for keys in [*filter(used.intersection, each_key_odd(BackendConfig, set()))][::STEP]:
        backend = {"type": kind, "config": needed.get(kind, {"dsn": "a"}) | keys}
        survey({"agents/a.yaml": {"agent": {"name": "a", "backend": backend}}})


@few
@given(chances)
def test_any_template(survey, chance):
    declared = [block_for(ParameterSpec, chance) | {"name": "a"}]
    template = document("AgentTemplate", block_for(AgentSpec, chance), parameters=declared)
    agent = document("Agent", {}, "a", extends="w", parameters={"a": chance.choice(ODD)})
    survey({"templates/w.yaml": template, "agents/a.yaml": agent})


@few
@given(chances)
def test_any_workflow(survey, chance):
    def flow():
        kind = chance.choice(list(TYPES))
        branches = {"branches": {chance.choice("a_ "): flow()}} if kind == "conditional" else {}
        return {"type": kind, **block_for(TYPES[kind], chance), **branches}

    schedule = block_for(ScheduleSpec, chance, "cron") if chance.random() < 0.3 else None
    spec = flow() if chance.random() < 0.8 else block_for(CoordinatorSpec, chance)
    files = {"agents/a.yaml": {"agent": {"name": "a"}}}
    found = survey(files | {"workflows/w.yaml": document("Workflow", spec, schedule=schedule)})
    for built in found.built.values():
        if workflow := built.definition.workflow:
            assert mermaid(workflow).startswith("flowchart")


@few
@given(chances)
def test_any_backend(survey, chance):
    backend = block_for(BackendFileSpec, chance, chance.choice(["database", "rest", "graphql"]))
    for block, key in (("database", "dsn"), ("rest", "base_url"), ("graphql", "endpoint")):
        if isinstance(backend.get(block), dict):
            backend[block].setdefault(key, value_for(str, key, chance))
    agent = {"agent": {"name": "a", "backend_path": "backends/b.yaml"}}
    survey({"agents/a.yaml": agent, "backends/b.yaml": {"kind": "Backend", **backend}})


@few
@given(chances)
def test_any_skill(survey, chance):
    agent = {"agent": {"name": "a", "skills": {"bindings": [{"mode": "always"}]}}}
    survey({"agents/a.yaml": agent, "skills/s.yaml": block_for(SkillSpec, chance)})


@few
@given(chances)
def test_any_server_file(tmp_path_factory, chance):
    file = tmp_path_factory.getbasetemp() / "fuzzed.yaml"
    file.write_text(json.dumps(block_for(ServerSpec, chance), ensure_ascii=False))
    try:
        assert load_settings(file.parent, config=file, environ=ENVIRON).file == file
    except SpecError as error:
        assert any(not problem.is_warning for problem in error.problems)


SAMPLES = {
    str(file.relative_to(EXAMPLES)): file.read_bytes()
    for glob in ("agents/[acf]*.yaml", "workflows/*.yaml", "patterns/top*", "skills/*/SKILL.md")
    for file in sorted(EXAMPLES.glob(glob))
}
SLIPS = [
    *b"&a *a <<: ? - : [ ] { } ' \" | > ! !! %YAML %TAG # \\ \\ud800 \\U99999999 \xff \0".split(),
    *(b"\n---\n", b"\n...\n", b"\n", b"\r", b"\t", b"  ", "\u2028".encode(), "\x85".encode(), b""),
]


@few
@given(chances)
def test_any_slip_in_an_example(survey, chance):
    path, data = chance.choice(list(SAMPLES.items()))
    for _ in range(chance.randint(1, 3)):
        at = chance.randrange(len(data) + 1)
        at = chance.choice([at, data.find(b" ", at) + 1, data.find(b"\n", at) + 1])
        data = data[:at] + chance.choice(SLIPS) + data[at + chance.choice([0, 0, 1, 9, 200]) :]
    survey({path: data})


PIECES = st.lists(st.sampled_from([*"${}:- a", "${", "{{", "}}", "${A}", "{{a}}", ":-"]))


@few
@given(PIECES.map("".join), PIECES.map("".join))
def test_a_variable_is_never_expanded_again_and_an_escaped_text_stays(text, value):
    def expanded(text):
        return Expansion(Variables({"A": value}), Report()).expand(
            Text(text, Place("a")), prose=True
        )

    assert expanded("<${A}>") == f"<{value}>"
    assert expanded(text.replace("${", "$${")) == text
