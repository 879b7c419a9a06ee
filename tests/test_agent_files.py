"""Agent files, through the compiler that the server and `validate` share."""

import json

import jsonschema
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from spec_support import built, problems, spec, survey
from support import agent_file, outside_folder

from treadle.spec.schema import agent_schema, server_schema
from treadle.validation import validate

HEAD = "apiVersion: loom/v1\nkind: Agent\nmetadata:\n  name: a\nspec:\n"  # five lines
BASE = """\
apiVersion: loom/v1
kind: AgentTemplate
metadata: {name: base}
parameters:
  - {name: topic, required: true}
  - {name: length, type: int, default: "100"}
spec:
  name: "{{topic}}-expert"
  system_prompt: You know {{topic}} and ${topic}, not {{unknown}}.
  llm: {temperature: 0.2, max_tokens: "{{length}}"}
  config: {max_turns: 3}
"""


def test_both_layouts_give_the_same_agent():
    k8s = spec(
        "apiVersion: loom/v1\nkind: Agent\n"
        "metadata: {name: a, description: D, version: 1.10, labels: {tags: [x, 2]}}\n"
        "spec: {system_prompt: P, tools: [t], config: {max_turns: 3, max_context_tokens: 9000}}"
    )
    legacy = spec(
        "agent: {name: a, description: D, metadata: {version: 1.10, tags: [x, 2]},\n"
        "  system_prompt: P, tools: {builtin: [t]}, behavior: {max_turns: 3},\n"
        "  llm: {max_context_tokens: 9000}}"
    )
    assert k8s == legacy
    assert k8s.metadata == {"version": "1.10", "tags": '["x", 2]'}
    assert (k8s.config.max_turns, k8s.llm.max_context_tokens) == (3, 9000)


def test_scalars_are_text_where_text_is_wanted_and_zero_means_what_it_should():
    found = spec(
        "agent: {name: no, description: off, system_prompt: 1.10, metadata: {on: 010},\n"
        "  llm: {temperature: 0, max_tokens: 0}, behavior: {max_turns: 0.0, timeout_seconds: ~}}"
    )
    assert (found.name, found.description, found.system_prompt) == ("no", "off", "1.10")
    assert found.metadata == {"on": "010"}
    assert (found.llm.temperature, found.llm.max_tokens) == (0, None)
    assert (found.config.max_turns, found.config.timeout_seconds) == (25, 300)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_files_load_however_they_were_saved(encoding, newline):
    def saved(text):
        return text.replace("\n", newline).encode(encoding)

    files = {
        "agents/a.yaml": saved(
            HEAD + "  system_prompt_file: p.md\n  system_prompt: |\n    é\n    日本\n"
        ),
        "p.md": saved("Shared\nrules.\n"),
    }
    assert spec(files).system_prompt == "Shared\nrules.\n\né\n日本"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (HEAD + "  llm:\n    modle: x\n", ':7: unknown key "modle". Did you mean "model"?'),
        (HEAD + "  systemPrompt: x\n", ':6: unknown key "systemPrompt". Did you mean "system_p'),
        (HEAD + "  llm: {}\n\trom: none\n", ":7: invalid YAML: this line is indented with a tab"),
        (HEAD + "\xa0\xa0llm: {}\n", ":6: this line is indented with a non-breaking space"),
        (HEAD + '  system_prompt: "open\n  llm: {}\n', ":6: invalid YAML: found unexpected end"),
        (HEAD + "  system_prompt: Rule: be kind\n", ":6: invalid YAML: mapping values"),
        (HEAD + "  rom:\xa0none\n  llm: {}\n", ":6: invalid YAML: a non-breaking space follows"),
        (
            HEAD + "  llm:\n    model:\xa0x\n",
            ':6: "llm" must be a block of keys, not text with a non-b',
        ),
        ("```yaml\n" + HEAD, ":1: invalid YAML: the file starts with a Markdown fence"),
        (HEAD + "  llm: {}\n  llm: {}\n", ':7: the key "llm" is already set at agents/a.yaml:6'),
        (HEAD + "  config: {}\n  behavior: {}\n", ':7: "behavior" sets what "config" at'),
        (HEAD + "  config:\n    max_turns: many\n", ':7: "config.max_turns" must be a whole n'),
        (HEAD + "  llm: {temperature: 3}\n", ':6: "llm.temperature" must be less than or equal'),
        (HEAD + "  llm: {model: x}\n", ':6: "llm" names a model but no provider'),
        (HEAD + "  llm: {provider: opnai}\n", ':6: unknown provider "opnai". Did you mean "openai'),
        (HEAD + "  system_prompt: [a]\n", ':6: "system_prompt" must be text, not a list'),
        (HEAD + "  memory: {type: sqlit}\n", 'not "sqlit". Did you mean "sqlite"?'),
        (HEAD + "  system_prompt: !!python/object x\n", ":6: the tag"),
        (HEAD + "  system_prompt: a\0b\n", ":6: the control character U+0000"),
        (HEAD.encode() + b"  system_prompt: caf\xe9\n", ":6: the byte 0xe9 is not valid UTF-8"),
        (HEAD + "  system_prompt_file: gone.md\n", ':6: cannot read "gone.md"'),
        (HEAD + "  system_prompt_file: ../x.md\n", "outside the project folder"),
        (HEAD + "  system_prompt_file: .env\n", "is hidden"),
        (HEAD, ':5: "spec" is missing or empty'),
        ("kind: Agnet\n", ':1: unknown kind "Agnet". Did you mean "Agent"?'),
        ("kind: Agent\nspec: {}\n", "the agent has no name"),
        ("# nothing yet\n", ":1: the file is empty"),
        ("- a\n", ":1: an agent is a block of keys, not a list"),
        ("a: &a [*a]\n", "has no finished anchor"),
        pytest.param("a: " + "[" * 100_000, "limits.yaml_nesting", id="deep"),
        pytest.param("#" * 2**21 + "#", "limits.file_bytes", id="large"),
        pytest.param(
            "a0: &a0 [x]\n"
            + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(20)),
            "limits.yaml_nodes",
            id="alias bomb",
        ),
        pytest.param(
            f"a: &a {'x' * 10**6}\nb: [{'*a,' * 99}]", "limits.file_bytes", id="text bomb"
        ),
    ],
)
def test_a_mistake_is_reported_with_its_line_and_its_fix(text, expected):
    found = survey(text)
    assert found.built == {}
    assert expected in "\n".join(map(str, found.problems()))


def test_no_key_is_ignored_in_silence():
    text = HEAD + "  colour: red\n  temperature: 1\n  tools: [nope]\n  observability: {x: 1}\n"
    assert problems(text + "...\nSome notes: [") == [
        'agents/a.yaml:6: warning: unknown key "colour" is ignored.',
        'agents/a.yaml:7: warning: "temperature" is ignored here. It belongs at llm.temperature.',
        'agents/a.yaml:8: warning: there is no built-in tool "nope" in this version, so it is left out.',
        'agents/a.yaml:9: warning: unknown key "x" is ignored.',
        'agents/a.yaml:10: warning: the text after "..." is not read. Start another document with "---".',
    ]


def test_a_prompt_that_may_not_say_what_was_meant_draws_a_warning():
    (cut,) = built(HEAD + "  system_prompt: You are our #1 agent.\n").warnings
    assert str(cut).startswith('agents/a.yaml:6: warning: this text ends at the "#"')
    leaf = "extends: base\nparameters: {topic: x}\nspec: {system_prompt: '{{topci}}'}"
    (slip,) = built({"agents/a.yaml": leaf, "agents/b.yaml": BASE}).warnings
    assert slip.message == '{{topci}} stays as written. Did you mean "topic"?'


def test_validate_reads_subfolders_as_the_server_does(tmp_path):
    for path, text in {
        "agents/skills/b.yaml": "spec: [",
        "agents/templates/a.yaml": agent_file(system_prompt_file="p.md"),
        "p.md": "Shared.",
    }.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text)

    for paths in ([tmp_path], tmp_path.glob("agents/*/*.yaml")):
        verdict = validate(paths)
        errors = [each.place.file for each in verdict.problems if not each.is_warning]
        assert (verdict.agents, errors) == (["support"], [str(tmp_path / "agents/skills/b.yaml")])


def test_only_braced_variables_expand_and_only_once():
    prompt = '{repo} {"a":1} {{x}} ${HOME} $100 $HOME $${HOME} ${NO:-fallback} ${UNSET}'
    agent = built(agent_file("a", prompt, config={"max_turns": "${N}"}), HOME="${N}", N="4")

    assert agent.definition.spec.system_prompt == (
        '{repo} {"a":1} {{x}} ${N} $100 $HOME ${HOME} fallback ${UNSET}'
    )
    assert agent.definition.spec.config.max_turns == 4
    assert agent.definition.shown.system_prompt == prompt
    assert ["UNSET is not set" in warning.message for warning in agent.warnings] == [True]


def test_an_unset_variable_and_the_database_key_are_errors_that_show_no_value():
    assert "M is not set" in problems(HEAD + "  llm: {provider: openai, model: '${M}'}")[0]
    (problem,) = problems(agent_file("a", "${TREADLE_DB_KEY:-x}"), TREADLE_DB_KEY="hush")
    assert "never expands" in problem and "warning" not in problem
    assert "hush" not in problems(HEAD + "  config: {max_turns: '${N}'}", N="hush")[0]


def test_anchors_merges_and_several_documents():
    found = survey(
        "agent: {name: a, llm: &m {temperature: 1, top_k: 3}, judge_llm: {<<: *m, top_k: 5}}\n"
        "---\n---\nagent: {name: b}\n"
    )
    judge = found.built["a"].definition.spec.judge_llm
    assert (sorted(found.built), judge.temperature, judge.top_k) == (["a", "b"], 1, 5)


def test_a_duplicate_name_names_both_places():
    assert problems({"agents/a.yaml": agent_file(), "agents/sub/b.yaml": agent_file()}) == [
        'agents/sub/b.yaml:4: the agent "support" is also defined at agents/a.yaml:4. '
        "Rename one of them."
    ]


def test_an_agent_extends_a_chain_of_templates():
    middle = "kind: AgentTemplate\nmetadata: {name: mid}\nextends: base\nspec: {llm: {top_k: 9}}"
    files = {"templates/base.yaml": BASE, "agents/mid.yaml": middle}
    leaf = "kind: Agent\nextends: mid\nparameters: {topic: '{{length}} $${X}'}\n"

    agent = built(files | {"agents/a.yaml": leaf + "spec: {llm: {temperature: 0.9}}"})

    found = agent.definition.spec
    assert found.name == "{{length}} ${X}-expert"
    assert found.system_prompt.endswith("${X} and {{length}} ${X}, not {{unknown}}.")
    assert (found.llm.temperature, found.llm.max_tokens, found.llm.top_k) == (0.9, 100, 9)
    assert found.config.max_turns == 3
    assert set(agent.revision.files) == {"agents/a.yaml", *files}
    from_environment = spec(files | {"agents/a.yaml": "extends: base"}, topic="tea", length="7")
    assert (from_environment.name, from_environment.llm.max_tokens) == ("tea-expert", 7)


@pytest.mark.parametrize(
    ("leaf", "base", "expected"),
    [
        (
            "extends: base",
            BASE,
            'a.yaml:1: the parameter "topic" (templates/b.yaml:5) needs a value',
        ),
        ("extends: bsae", BASE, 'a.yaml:1: there is no template "bsae". Did you mean "base"?'),
        (
            "extends: base\nparameters: {topik: x}",
            BASE,
            'a.yaml:2: no template has a parameter "to',
        ),
        ("extends: base\nparameters: {topic: x, length: y}", BASE, '"length" must be int'),
        ("extends: base", BASE + "extends: base", "templates go round"),
        ("extends: base", BASE + "  rmo: x", 'b.yaml:12: unknown key "rmo". Did you mean "rom"?'),
    ],
)
def test_mistakes_with_templates(leaf, base, expected):
    assert expected in "\n".join(problems({"agents/a.yaml": leaf, "templates/b.yaml": base}))


WORDS = st.sampled_from(
    """spec agent llm tools custom config behavior memory name metadata labels extends parameters
    kind Agent AgentTemplate skills model provider max_turns system_prompt_file implementation
    max_context_tokens required default type << 0 -1 true ${A} {{name}} a.py:f""".split()
)
TREES = st.recursive(
    WORDS | st.none() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=5),
    max_leaves=20,
)


@given(TREES, st.sampled_from(["", "agent", "spec"]), st.integers(0, 400))
def test_any_file_is_built_or_rejected_and_never_a_bug(tree, under, cut):
    document = {"metadata": {"name": "a"}, under: tree} if under else tree
    text = yaml.safe_dump(document)
    for found in (survey(text), survey(text[:cut]), survey((BASE + text)[cut:])):
        assert not any("a bug in Treadle" in problem.message for problem in found.problems())


@pytest.mark.slow
def test_every_agent_and_template_of_looms_samples_loads(monkeypatch):
    def name_in(file):
        written = yaml.safe_load(file.read_text())
        return (written.get("metadata") or written["agent"])["name"]

    samples = outside_folder("loom", "samples")
    monkeypatch.setenv("OPENAI_BASE_URL", "http://127.0.0.1:1/v1")

    verdict = validate([samples, samples / "brainstorm-session"])

    assert [str(each) for each in verdict.problems if not each.is_warning] == []
    assert [str(each) for each in verdict.problems if "unknown key" in each.message] == []
    files = list(samples.glob("**/agents/*.yaml"))
    assert files and {name_in(file) for file in files} <= set(verdict.agents)
    for file in (*files, *samples.glob("templates/*.yaml")):
        jsonschema.validate(yaml.safe_load(file.read_text()), agent_schema())


def test_the_schema_takes_what_the_parser_takes_and_catches_slips():
    for schema in (agent_schema(), server_schema()):
        jsonschema.Draft202012Validator.check_schema(json.loads(json.dumps(schema)))
    validator = jsonschema.Draft202012Validator(agent_schema())
    for text in (BASE, agent_file(tools=["a"]), "agent: {name: a, behavior: {max_turns: 2}}"):
        validator.validate(yaml.safe_load(text))
    for text in (agent_file(llm={"modle": "x"}), agent_file(config={"max_turns": "many"}), "{}"):
        assert not validator.is_valid(yaml.safe_load(text))
