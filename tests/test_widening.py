"""What a revision is said to gain. tests/test_authoring.py shows it to an approver."""

from typing import get_args

import pytest
import yaml
from spec_support import built, survey
from support import agent_file

from treadle.runtime.releasing.widening import widenings
from treadle.runtime.releasing.widening_keys import ITEMS, KEYS, Wider
from treadle.spec.agent import AgentSpec
from treadle.spec.conform import is_spec, keys_of

SHOP = """
import treadle

@treadle.tool(requires_approval=True)
def refund(order: str) -> str:
    return "done"

@treadle.tool
def find(order: str) -> str:
    return "found"
"""
REFUND = {"custom": [{"implementation": "tools/shop.py:refund"}]}
ASKING = {"require_approval": True}
RULE = {"kind": "denylist", "name": "big", "matcher": {"param_path": "total", "value": "9"}}
CASE = {"name": "greets", "input": "Hi", "expect": {"contains": "Hello"}}
HTTP = {"tools": ["http_request"]}


def agent(spec, files=None, **environ):
    own = {"agents/a.yaml": agent_file(**spec), "tools/shop.py": SHOP}
    return built(own | (files or {}), **environ)


def rest(**config):
    return {"backend": {"type": "rest", "config": {"base_url": "http://a.test", **config}}}


def blocks_in(annotation):
    if is_spec(annotation):
        return [annotation]
    return [block for each in get_args(annotation) for block in blocks_in(each)]


def test_every_key_of_an_agent_is_classed():
    assert AgentSpec in KEYS
    for model, classed in KEYS.items():
        keys = {name: key for name, key in keys_of(model).items() if not key.no_effect}
        assert classed.keys() == keys.keys(), f"class each key of {model} in widening_keys.py"
        for name, when in classed.items():
            if when in (Wider.INSIDE, Wider.PRESENT):
                (block,) = blocks_in(keys[name].type)
                assert block in KEYS and (block is keys[name].type or block in ITEMS), name


# Each goes from the narrower to the wider, and the way back gains nothing.
WIDER = [
    ({}, {"tools": REFUND}, ["New tool: refund."]),
    ({}, {"tools": ["contact_human"]}, ["New tool: contact_human."]),
    ({"tools": REFUND | {"hide": ["ref*"]}}, {"tools": REFUND}, ["New tool: refund."]),
    ({}, HTTP, ["New tool: http_request.", "May reach any public host."]),
    (
        HTTP | {"config": {"allowed_domains": ["a.test"]}},
        HTTP | {"config": {"allowed_domains": ["a.test", "b.test"]}},
        ["May reach b.test."],
    ),
    (
        {"tools": REFUND},
        {"tools": REFUND | {"contracts": {"*": {"requires_approval": False, "read_only": True}}}},
        [
            "refund is now claimed to be read-only, so checks and replays run it.",
            "refund no longer needs approval.",
        ],
    ),
    (
        {"tools": REFUND | {"contracts": {"refund": {"hidden": True, "max_cost": 1}}}},
        {"tools": REFUND},
        ["refund is no longer hidden from the model.", "refund may cost more in a turn."],
    ),
    ({}, {"tools": {"mcp": [{"server": "git"}]}}, ["New MCP server: git."]),
    (
        {"tools": {"mcp": [{"server": "git", "tools": ["log"], "exclude": ["push"]}]}},
        {"tools": {"mcp": [{"server": "git"}]}},
        [
            "tools.mcp[git].tools is no longer limited to log.",
            "tools.mcp[git].exclude no longer has push.",
        ],
    ),
    (
        {
            "tools": {
                "mcp": [{"server": "git"}],
                "hide": ["git_push"],
                "contracts": {"git_*": {"requires_approval": True}},
            }
        },
        {"tools": {"mcp": [{"server": "git"}]}},
        ["git_* no longer needs approval.", "git_push is no longer hidden from the model."],
    ),
    ({"tools": {"hooks": [RULE]}}, {}, ['The rule "big" is removed.']),
    (
        {"tools": {"permissions": ASKING | {"disabled_tools": ["x"]}}},
        {},
        [
            "tools.permissions.disabled_tools no longer has x.",
            "tools.permissions.require_approval is switched off.",
        ],
    ),
    (
        {"tools": {"permissions": ASKING}},
        {
            "tools": {
                "permissions": ASKING | {"allowed_tools": ["x"], "default_action": "allow"},
                "hooks": [{"kind": "allow", "scope": "y"}],
            }
        },
        [
            "No longer in need of approval: x.",
            "A call that nobody approves in time now runs.",
            "The rule on y lets calls run without approval.",
        ],
    ),
    (
        {},
        {"tools": {"folders": [{"path": "out", "writable": True}]}},
        ["New folder: out.", "tools.folders[out].writable is switched on."],
    ),
    (
        {},
        {"config": {"allow_code_execution": True, "max_turns": 40}},
        ["config.max_turns rises from 25 to 40.", "config.allow_code_execution is switched on."],
    ),
    (
        {"budget": {"turn": {"dollars": 1}, "session": {"tokens": 9}}},
        {"budget": {"turn": {"dollars": 2.5}}},
        [
            "budget.turn.dollars rises from 1 to 2.5.",
            "budget.session.tokens is no longer set (it was 9).",
        ],
    ),
    ({}, {"llm": {"fallback": ["openai/gpt-4o"]}}, ["llm may fall back on openai/gpt-4o."]),
    (rest(), rest(allow_writes=True), ["New tool: api_send.", "The backend can now write."]),
    (rest(), rest(max_bytes=2**21), ['The backend\'s "max_bytes" is higher.']),
    ({}, rest(), ["New tool: api_get.", "New backend, of type rest."]),
    ({}, {"delegates": ["critic"]}, ["New tool: task.", "New delegate: critic."]),
    (
        HTTP | {"ephemeral_agents": [{"role": "scout", "max_spawns": 1}]},
        HTTP | {"ephemeral_agents": [{"role": "scout", "template": HTTP}]},
        [
            "ephemeral_agents[scout].max_spawns is no longer set (it was 1).",
            "The role scout gets the tools http_request.",
        ],
    ),
    ({"checks": [CASE]}, {}, ['The check "greets" is removed.']),
    (
        {"rollout": {"share": 0.1}},
        {},
        ["The rollout is removed, so this revision and later ones have no canary."],
    ),
    (
        {"rollout": {"share": 0.1}},
        {"rollout": {"min_turns": 2}},
        ["rollout.min_turns falls from 20 to 2."],
    ),
]


@pytest.mark.parametrize(("narrow", "wide", "said"), WIDER, ids=[case[2][0] for case in WIDER])
def test_what_widens_is_listed_and_what_narrows_is_not(narrow, wide, said):
    before, after = agent(narrow), agent(wide)

    assert widenings(before, after) == said
    assert widenings(after, before) == widenings(after, after) == []


def test_what_may_go_either_way_is_said_to_have_changed():
    before = agent(rest() | {"tools": REFUND | {"hooks": [RULE]}, "checks": [CASE]})
    spec = rest(base_url="http://b.test") | {
        "tools": REFUND | {"hooks": [RULE | {"scope": "find"}]},
        "checks": [CASE | {"input": "Ho"}],
        "llm": {"provider": "anthropic"},
        "prompt": "Be chatty.",
    }

    assert widenings(before, agent(spec, {"tools/shop.py": SHOP.replace("done", "ok")})) == [
        "The code of refund changed.",
        'The rule "big" changed.',
        'The backend may point elsewhere: its "base_url" changed.',
        "llm.provider is now anthropic.",
        'The check "greets" changed.',
    ]


def test_a_new_agent_is_granted_its_skills_tools_and_backend_file():
    skill = {
        "kind": "Skill",
        "metadata": {"name": "fetch"},
        "prompt": {"instructions": "Fetch."},
        "tools": {"required_tools": ["file_read"]},
    }
    backend = "kind: Backend\nname: b\ntype: rest\nrest: {base_url: 'http://a.test/${PART}'}\n"
    files = {"skills/": "fetch.yaml", "skills/fetch.yaml": yaml.safe_dump(skill), "b.yml": backend}
    spec = {"skills": {"enabled": True}, "backend_path": "b.yml"}
    reading = agent(spec, files, PART="v1")

    assert widenings(None, agent({})) == []
    assert widenings(None, reading) == [
        "New tool: api_get.",
        "New tool: file_read (while a skill needs it).",
        "New tool: manage_skills.",
        "New skill: fetch.",
        "New backend, of type rest.",
        "Reads the variable PART, in backend.",
    ]
    writing = agent(spec, files | {"b.yml": f"{backend}allow_writes: true\n"}, PART="v1")
    assert widenings(reading, writing) == ["New tool: api_send.", "The backend can now write."]


def test_no_variable_is_expanded_and_one_that_moves_is_listed():
    environ = {"WORD": "hush", "NUMBER": "7777", "TOOL": "http_request", "MODEL": "openai/hush"}
    spec = {
        "tools": {"builtin": ["${TOOL}"], "custom": [REFUND["custom"][0] | {"name": "${WORD}"}]},
        "config": {"max_turns": "${NUMBER}", "allowed_domains": ["${WORD}.test"]},
        "llm": {"provider": "openai", "model": "${WORD}", "fallback": ["${MODEL}"]},
        "delegates": ["${WORD}"],
        "ephemeral_agents": [{"role": "r", "template": {"tools": ["${TOOL}"]}}],
    }
    said = "\n".join(widenings(None, agent(spec, **environ)))

    assert not [value for value in environ.values() if value in said], said
    assert "config.max_turns rises from 25 to ${NUMBER}." in said
    hidden = rest(auth={"token": "${WORD}"})
    told = agent(hidden | {"prompt": "Say ${WORD}, not $${OTHER}."}, **environ)
    assert widenings(agent(hidden, **environ), told) == [
        "Reads the variable WORD, in system_prompt."
    ]


def test_a_workflow_gains_members_a_schedule_and_loses_a_gate():
    def flow(stages, prompt="Go", **more):
        spec = {"type": "pipeline", "initial_prompt": prompt, "stages": stages}
        file = {"kind": "Workflow", "metadata": {"name": "w"}, "spec": spec, **more}
        return survey({"workflows/w.yaml": yaml.safe_dump(file)}).built["w"]

    gated = [{"agent_id": "a", "hitl_gate": {"on_timeout": "fail"}}]
    schedule = {"cron": "@daily", "enabled": True, "user": "ada"}
    after = flow([{"agent_id": "a"}, {"agent_id": "b"}], schedule=schedule)

    assert widenings(flow(gated), flow(gated, "Run")) == []
    assert widenings(None, flow(gated)) == ["Hands work to a."]
    assert widenings(flow(gated), after) == [
        "Hands work to b.",
        "Fewer stages wait for a person.",
        "The workflow's steps, gates or limits changed.",
        "Runs on a new or changed schedule (@daily), as the user ada.",
    ]
