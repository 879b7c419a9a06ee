"""Skill and pattern files as people write them, our own, and Loom's."""

import re
import shutil
import sqlite3

import duckdb
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from library_support import active, everything, patterns_in, skill_file
from support import ROOT, agent_file, outside_folder, weave

from treadle.knowledge.patterns import wording
from treadle.knowledge.skills.binding import Bound
from treadle.knowledge.skills.roster import Roster
from treadle.registry.folder import listing_of
from treadle.spec.library import Shelf
from treadle.spec.limits import Limits
from treadle.spec.variables import Variables
from treadle.testing import call
from treadle.validation import validate

MARKDOWN = "---\nname: write\ndescription: Écrire.\n---\nOne.\nTwo.\n"


def shelved(kind, files):
    def read(path):
        data = listing_of(path, files) if path.endswith("/") else files[path]
        return data if isinstance(data, bytes) else data.encode()

    shelf = Shelf(Limits())
    if kind == "patterns":
        return shelf.patterns(kind, read)
    return shelf.skills(kind, read, Variables({"TEAM": "blue"}))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_skill_loads_however_it_was_saved(encoding, newline):
    text = f"\n{MARKDOWN}".replace("---\n", "--- \n").replace("\n", newline)
    spec = shelved("skills", {"skills/x/skill.md": text.encode(encoding)}).items["write"].spec

    assert (spec.metadata.description, spec.prompt.instructions) == ("Écrire.", "One.\nTwo.")


def test_only_the_bullets_of_when_to_use_are_keywords():
    text = MARKDOWN + "## When to Use\n- refund me\n### When NOT to use\n- cancel\n"
    (skill,) = shelved("skills", {"skills/write/SKILL.md": text}).items.values()
    assert skill.spec.trigger.keywords == ("refund me",)


def test_front_matter_takes_the_keys_of_the_yaml_form_and_others_become_labels():
    text = """---
description: >
  Folded
  text.
license: MIT
allowed-tools: Bash
metadata: {version: 2.0, risk_level: high, team: a}
trigger: {mode: manual}
tools: {required_tools: [workspace]}
---
See [it](../other/SKILL.md).
## When to use this skill
* first
- second
## Steps
- no keyword
"""
    library = shelved("skills", {"skills/by-folder/SKILL.md": text})
    skill = library.items["by-folder"]

    assert skill.is_risky and skill.labels == {"domain": "general", "team": "a", "license": "MIT"}
    assert (skill.spec.metadata.version, skill.spec.metadata.description) == (
        "2.0",
        "Folded text.\n",
    )
    assert (skill.spec.trigger.mode, skill.spec.trigger.keywords) == ("manual", ("first", "second"))
    assert (skill.spec.skill_refs, skill.spec.tools.required_tools) == (("other",), ("workspace",))
    assert [(each.place.line, each.is_warning) for each in library.problems] == [(6, True)]


def test_a_library_holds_skills_whose_variables_expand_and_a_name_is_taken_once():
    listed = [yaml.safe_load(skill_file(name, "For ${TEAM}.")) for name in ("one", "two")]
    files = {"skills/a.yaml": yaml.safe_dump({"kind": "SkillLibrary", "skills": listed})}
    library = shelved("skills", files | {"skills/b.yaml": skill_file("two")})

    assert [each.spec.prompt.instructions for each in library.items.values()] == ["For blue."] * 2
    assert [str(each) for each in library.problems] == [
        'skills/b.yaml:1: warning: "two" is also defined in skills/a.yaml, which applies. Rename one.'
    ]


@pytest.mark.parametrize(
    ("path", "text", "expected"),
    [
        ("skills/a/SKILL.md", "# No front matter", ":1: it must start with"),
        ("skills/a/SKILL.md", "---\nname: a\n---\n\n", ":4: nothing follows"),
        (
            "skills/a/SKILL.md",
            "---\n\nname: My Skill\n---\nx",
            ':3: "metadata.name" must be lower-case',
        ),
        (
            "skills/a/SKILL.md",
            "---\nname: a\ndescripton: x\n---\nx",
            ':3: unknown key "descripton"',
        ),
        ("skills/a.yaml", "", ":1: the file is empty"),
        ("skills/a.yaml", "metadata: {name: a}", '"prompt" is missing'),
        ("skills/a.yaml", agent_file(), ':2: "kind" must be Skill'),
        ("skills/a.yaml", skill_file("a", metadata={"risk_level": "hihg"}), 'Did you mean "high"?'),
        (
            "skills/a.yaml",
            skill_file("a", task_template={"steps": [{"title": "x", "depends_on": [0]}]}),
            "only on earlier steps",
        ),
        ("patterns/a.yaml", "- a list", ":1: a pattern is a block of keys"),
        ("patterns/a.yaml", "title: x", ":1: the pattern says nothing"),
        ("patterns/a.yaml", "description: x\ntitle: [a]", ':2: "title" must be text'),
        ("patterns/a.yaml", "kind: PatternLibrary\npatterns: []", '"spec.entries"'),
        (
            "patterns/a.yaml",
            "kind: PatternLibrary\nspec:\n  entries:\n  - description: x",
            ":4: the pattern has no name",
        ),
    ],
)
def test_a_mistake_is_reported_with_its_line(path, text, expected):
    library = shelved(path.partition("/")[0], {path: text})

    (problem,) = library.problems
    assert not library.items and not problem.is_warning and expected in str(problem)


def test_validate_fails_on_a_broken_file_that_the_agent_would_skip(tmp_path):
    for path, text in {
        "agents/a.yaml": agent_file(skills={}),
        "skills/good.yaml": skill_file("good"),
        "skills/bad/SKILL.md": "No front matter",
        "patterns/bad.yaml": "title: [",
    }.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text)

    verdict = validate([tmp_path])

    errors = sorted(each.place.file for each in verdict.problems if each.place.file.count("bad"))
    assert errors == [f"{tmp_path}/patterns/bad.yaml", f"{tmp_path}/skills/bad/SKILL.md"]
    assert verdict.agents == ["support"]


KEYS = st.sampled_from(
    "kind metadata name prompt instructions trigger keywords tools skills spec entries description "
    "templates content use_cases parameters task_template steps labels domain priority".split()
)
TREES = st.recursive(
    st.sampled_from([None, "", "a", 1, "PatternLibrary", "SkillLibrary", "²"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=4),
    max_leaves=10,
)


@settings(max_examples=60)
@given(TREES)
def test_any_file_is_read_or_reported(tree):
    text = yaml.safe_dump(tree)
    for path, content in (
        ("skills/a.yaml", text),
        ("skills/a/SKILL.md", f"---\n{text}---\nx"),
        ("patterns/a.yaml", text),
    ):
        library = shelved(kind := path.partition("/")[0], {path: content})
        assert library.items or library.problems
        for pattern in library.items.values() if kind == "patterns" else ():
            assert len(wording.shown(pattern, 200, len)) <= 200


SKILLS = shelved(
    "skills", {f"skills/{n}.yaml": skill_file(f"s{n}", sticky=n == 0) for n in range(6)}
).items


@given(
    st.lists(st.tuples(st.sampled_from(sorted(SKILLS)), st.booleans()), max_size=12),
    st.integers(1, 4),
)
def test_no_sequence_of_loads_breaks_a_limit_or_displaces_a_sticky_skill(loads, most):
    bound = {name: Bound(skill, "lazy", int(name[1]) % 3, {}) for name, skill in SKILLS.items()}
    shown = {}
    for name, is_asked_for in loads:
        roster = Roster(bound, lambda each: (each, 10 + 10 * int(each[1])), most, 100, 100)
        assert roster.take_up(shown) == []
        may = name in shown or not roster.why_not(name, is_asked_for=is_asked_for)
        roster.add(name, is_asked_for=is_asked_for)

        assert len(roster.active) <= most and sum(roster.shown(n)[1] for n in roster.active) <= 100
        assert "s0" not in roster.gone and (name in roster.active) == may
        assert may or roster.active == list(shown)
        shown = {each: each for each in roster.active}


def test_our_own_skills_and_patterns_are_valid():
    verdict = validate([ROOT / "skills", ROOT / "patterns"])
    assert (verdict.files, verdict.problems) == (7, set())


ORDERS = "(1, 'a', 1, 10), (1, 'a', 2, 30), (2, 'a', 1, 10), (2, 'b', 4, 5), (3, 'a', 2, 0)"
VALUES = {"table": "orders", "key": "buyer", "newest": "mon", "group": "shop", "item": "buyer"}
VALUES |= {"amount": "paid", "n": "1", "period": "mon", "user": "buyer"}


@pytest.mark.parametrize("connect", [sqlite3.connect, duckdb.connect])
@pytest.mark.parametrize(
    ("name", "template", "expected"),
    [
        ("find_duplicates", "count", [(1, 2), (2, 2)]),
        (
            "find_duplicates",
            "keep_newest",
            [(1, "a", 2, 30, 1), (2, "b", 4, 5, 1), (3, "a", 2, 0, 1)],
        ),
        ("top_n_per_group", "ranked", [("a", 1, 40, 1), ("b", 2, 5, 1)]),
        (
            "period_over_period",
            "change",
            [(1, 20, None, None), (2, 30, 20, 50), (4, 5, None, None)],
        ),
        (
            "cohort_retention",
            "retention",
            [(1, 0, 2, 100), (1, 1, 1, 50), (1, 3, 1, 50), (2, 0, 1, 100)],
        ),
    ],
)
def test_our_templates_give_the_right_rows(connect, name, template, expected):
    sql = yaml.safe_load((ROOT / f"patterns/{name}.yaml").read_text())["templates"][template][
        "content"
    ]
    db = connect(":memory:")
    db.execute("CREATE TABLE orders (buyer INT, shop TEXT, mon INT, paid INT)")
    db.execute(f"INSERT INTO orders VALUES {ORDERS}")

    assert (
        sorted(db.execute(re.sub(r"{{(\w+)}}", lambda m: VALUES[m[1]], sql)).fetchall()) == expected
    )
    db.close()


@pytest.mark.slow
async def test_every_sample_of_looms_loads_and_reaches_the_model(serve, model, tmp_path):
    samples, model.otherwise = outside_folder("loom", "samples"), "OK."
    for folder in ("skills", "patterns"):
        shutil.copytree(samples / folder, tmp_path / "project" / folder)
    server = await serve({"agents/a.yaml": agent_file(config={"skills": {}, "patterns": {}})})

    async def told(text, *steps, **fields):
        model.will(*steps)
        await weave(server, text, **fields)
        return model.requests[-1]

    assert not [each for each in validate([server.root]).problems if not each.is_warning]
    for file in sorted(samples.glob("skills/*.yaml")):
        skill = yaml.safe_load(file.read_text())
        name, trigger = skill["metadata"]["name"], skill["trigger"]
        for request in (
            await told(f"{trigger['slash_commands'][0]} now"),
            await told(f"I need help: {trigger['keywords'][0]}"),
            await told("Hi", call("manage_skills", {"action": "load", "name": name})),
        ):
            assert name in active(request)
            assert skill["prompt"]["instructions"].strip()[:300] in everything(request)
    for file in sorted(samples.glob("patterns/*.yaml")):
        keys = yaml.safe_load(file.read_text())
        for pattern in keys["spec"]["entries"] if "spec" in keys else [keys]:
            name, start = pattern["name"], pattern["description"].strip()[:60]
            chosen = await told(f"Please do this: {name.replace('_', ' ')}")
            name = f"{keys['metadata']['name']}/{name}" if "spec" in keys else name
            loaded = await told("Hi", call("load_pattern", {"reference": name}))
            assert start in (await told("Hi", force_pattern=name)).texts[-1]
            assert start in loaded.texts[-1] and patterns_in(everything(chosen))
