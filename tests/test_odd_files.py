"""Files as people really save them, and files that would make the parser work without end."""

import json

import pytest
from spec_support import problems, spec

from treadle.spec.regexes import regex_problem
from treadle.store.keys import read_key_file
from treadle.validation import validate

RAW_KEY = "0123456789abcdef" * 4


def agent(**keys):
    return json.dumps({"agent": {"name": "a", **keys}})


def extending(body, declared, **given):
    template = {"kind": "AgentTemplate", "metadata": {"name": "t"}, "spec": body}
    return {
        "templates/t.yaml": json.dumps(template | {"parameters": declared}),
        "agents/a.yaml": agent(extends="t", parameters=given),
    }


def pipeline(prompt, stages):
    keys = {"type": "pipeline", "initial_prompt": prompt, "stages": stages}
    workflow = {"kind": "Workflow", "metadata": {"name": "w"}, "spec": keys}
    return {"workflows/w.yaml": json.dumps(workflow)}


@pytest.mark.parametrize("text", [f"{RAW_KEY} \r\n", f"{RAW_KEY}\n   \n", f"\t{RAW_KEY}"])
def test_spaces_do_not_make_a_passphrase_of_a_raw_key(tmp_path, text):
    (tmp_path / "key").write_text(text)
    assert read_key_file(tmp_path / "key").value == f"x'{RAW_KEY}'"


def test_a_passphrase_keeps_its_spaces(tmp_path):
    (tmp_path / "key").write_text(" open sesame \n")
    assert read_key_file(tmp_path / "key").value == " open sesame "


REFUSALS = {
    'b.yml:2: "kind" must be Backend here, not "Backend."': {
        "agents/a.yaml": agent(backend_path="backends/b.yml"),
        "backends/b.yml": "name: b\nkind: Backend.",
    },
    "Use one of: Agent, AgentTemplate, Workflow, Backend.": "kind: Ｗｏｒｋｆｌｏｗ",
    "the default of A cannot hold a variable": agent(rom="${A:-${B}}"),
    "the texts are too large once expanded": extending(
        {"memory": {"keep_whole": ["x{{p}}"] * 50}}, [{"name": "p"}], p="x" * 100_000
    ),
    '"parameters" may list 100': extending({"rom": "none"}, [{"name": "p"}] * 101),
    '"required" must be true or false': extending({"rom": "a"}, [{"name": "p", "required": "x"}]),
    '{p: ...}". A country.': extending(
        {"rom": "none"}, [{"name": "p", "required": True, "description": "A country."}]
    ),
    "the file has over 1,000 problems": agent(system_prompt="${a:-" * 2002),
    '"stages" may have at most 1,000 items': pipeline("x", [{"agent_id": "a"}] * 1001),
    '"stages" is empty. Give it an item.': pipeline("x", []),
    '"checks.name" may have at most 200 characters': agent(checks=[{"name": "x" * 201}]),
    "nested too deeply": agent(answer_checks={"ids": True, "id_patterns": ["(" * 900]}),
    "repeats too often": agent(
        tools={
            "hooks": [
                {
                    "kind": "ask",
                    "matcher": {"param_path": "a", "op": "regex", "value": "(a{400}){400}"},
                }
            ]
        }
    ),
}


@pytest.mark.parametrize("words", REFUSALS)
def test_a_refusal_names_its_cause(words):
    assert words in "\n".join(problems(REFUSALS[words]))


def test_a_list_whose_only_item_is_wrong_is_not_called_empty():
    assert problems(pipeline("x", [{"prompt_template": "y"}])) == [
        'workflows/w.yaml:1: "stages.agent_id" is missing. Add it.'
    ]


def test_a_workflow_says_that_it_extends_nothing():
    text = pipeline("x", [{"agent_id": "a"}])["workflows/w.yaml"].replace(
        "{", '{"extends": "t", ', 1
    )
    assert problems({"workflows/w.yaml": text, "agents/a.yaml": agent()}) == [
        'workflows/w.yaml:1: warning: "extends" has no effect: a workflow has no template.'
    ]


def test_counts_side_by_side_do_not_multiply():
    assert regex_problem(r"[({]\w{64}-(\d{100}\(){3}-[a-f]{900}x{0,99999999}") == ""


def test_the_first_of_many_merged_blocks_wins():
    blocks = ", ".join(f"{{k{number}: v, same: n{number}}}" for number in range(5_000))
    labels = spec(f"agent:\n  name: a\n  metadata:\n    <<: [{blocks}]\n    k1: own").metadata
    assert (len(labels), labels["same"], labels["k1"]) == (5_001, "n0", "own")


def test_a_prompt_may_be_full_of_placeholders():
    prompt = "{{question}}" * 50_000
    assert spec(extending({"system_prompt": prompt}, [{"name": "p"}])).system_prompt == prompt


def test_validate_warns_of_a_delegate_that_no_file_defines(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", "http://127.0.0.1:1/v1")  # never called
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "agents").mkdir()
    (folder / "reader.yaml").write_text("agent: {name: reader}")
    (folder / "a.yaml").write_text("agent:\n  name: a\n  delegates:\n  - reader\n  - raeder")

    assert list(map(str, validate([folder / "a.yaml"]).problems)) == [
        'agents/a.yaml:5: warning: no file defines a valid agent "raeder". Did you mean "reader"?'
    ]
