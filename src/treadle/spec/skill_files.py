"""Reading skills: Loom's YAML and SKILL.md, both into one spec."""

import posixpath
import re
from dataclasses import dataclass

from treadle.spec.conform import check_keys, conform, keys_of
from treadle.spec.limits import Limits
from treadle.spec.problems import Place, Report, rejected
from treadle.spec.skills import SkillMetadataSpec, SkillSpec
from treadle.spec.tree import Items, Map, Node, Text, describe, locate
from treadle.spec.variables import Variables
from treadle.spec.yaml_file import parse_yaml

_FRONT_MATTER = re.compile(r"\s*---[ \t]*(\n.*?\n|\n)(?:---|\.\.\.)[ \t]*(?:\n|\Z)", re.DOTALL)
_BARE_DESCRIPTION = re.compile(r"""^description:[ \t]+([^\s"'|>].*)$(?!\n[ \t]+\S)""", re.MULTILINE)
_WHEN_TO_USE = re.compile(r"^## +When to Use.*\n((?:(?!#+ ).*\n?)*)", re.MULTILINE | re.IGNORECASE)
_BULLET = re.compile(r"^ *[-*+] +(.+)", re.MULTILINE)
_SIBLING = re.compile(r"\]\(\.\./([\w-]+)/SKILL\.md")
_AS_LABELS = ("license", "compatibility")
_OF_METADATA = ("name", "description", "version", "author")
_MARKDOWN_CONFIDENCE = "0.6"  # its keywords are whole sentences


@dataclass(frozen=True)
class Skill:
    spec: SkillSpec
    tree: Map

    @property
    def name(self) -> str:
        return self.spec.metadata.name

    @property
    def path(self) -> str:
        return self.tree.place.file

    @property
    def is_risky(self) -> bool:
        return self.spec.metadata.risk_level in ("high", "restricted")

    @property
    def labels(self) -> dict[str, str]:
        about = self.spec.metadata
        own = {"domain": about.domain, "author": about.author, "status": about.status}
        given = own | {"backend": self.spec.backend}
        return {key: value for key, value in given.items() if value} | about.labels

    def place(self, *path: str | int) -> Place:
        return locate(self.tree, path)[1]


def is_markdown_skill(path: str) -> bool:
    return posixpath.basename(path).lower() == "skill.md"


def read_skills(
    path: str, text: str, limits: Limits, variables: Variables, report: Report
) -> list[Skill]:
    """Raises SpecError. A SKILL.md is often a stranger's, so no variable expands in it."""
    if is_markdown_skill(path):
        return [_checked(_from_markdown(path, text, limits, report), None, report)]
    trees = [tree for node in parse_yaml(path, text, limits, report) for tree in _skills_in(node)]
    if not trees:
        raise rejected(Place(path), "the file is empty. Write a skill in it, or delete it.")
    return [_checked(tree.without("apiVersion", "kind"), variables, report) for tree in trees]


def _skills_in(node: Node) -> list[Map]:
    if not isinstance(node, Map):
        assert node is not None
        raise rejected(node.place, f"a skill is a block of keys, not {describe(node)}.")
    kind = node.get("kind")
    if not kind or str(kind).lower() == "skill":
        return [node]
    if str(kind).lower() != "skilllibrary":
        raise rejected(node.places["kind"], f'"kind" must be Skill here, not {describe(kind)}.')
    if not isinstance(listed := node.get("skills"), Items):
        raise rejected(node.place, 'a SkillLibrary needs a list under "skills".')
    return [tree for item in listed if item is not None for tree in _skills_in(item)]


def _checked(tree: Map, variables: Variables | None, report: Report) -> Skill:
    skill = Skill(conform(tree, SkillSpec, variables, report), tree)
    template = skill.spec.task_template
    for index, step in enumerate(template.steps if template else ()):
        if not all(0 <= earlier < index for earlier in step.depends_on):
            place = skill.place("task_template", "steps", index, "depends_on")
            report.error(place, f"step {index} can depend only on earlier steps, counted from 0.")
    if not skill.spec.prompt.instructions.strip():
        report.error(skill.place("prompt"), "the skill has no instructions. Write them.")
    report.raise_errors()
    return skill


def _from_markdown(path: str, text: str, limits: Limits, report: Report) -> Map:
    top = Place(path)
    if not (found := _FRONT_MATTER.match(text)):
        raise rejected(top, 'it must start with "name" and "description" between two lines of ---.')
    front = _front_matter(
        path, "\n" * text.count("\n", 0, found.start(1)) + found[1], limits, report
    )
    body, start = text[found.end() :], Place(path, text.count("\n", 0, found.end()) + 1)
    if not body.strip():
        raise rejected(start, "nothing follows the front matter. Write the instructions there.")
    own = [key for key in keys_of(SkillSpec) if key != "prompt"]
    check_keys(front, (*own, *_OF_METADATA, *_AS_LABELS), report)
    metadata = _metadata(front, posixpath.basename(posixpath.dirname(path)))
    uses = _BULLET.findall(section[1]) if (section := _WHEN_TO_USE.search(body)) else []
    mode = "always" if str(metadata["name"]).endswith("-skill-index") else "auto"
    trigger = _block(top, mode=mode, min_confidence=_MARKDOWN_CONFIDENCE, keywords=uses)
    tree = _block(top, skill_refs=list(dict.fromkeys(_SIBLING.findall(body))))
    tree = tree.overlaid(front.without(*(key for key in front if key not in own)))
    if isinstance(given := tree.get("trigger") or Map(top), Map):
        tree.put("trigger", trigger.overlaid(given), given.place)
    tree.put("metadata", metadata, top)
    tree.put("prompt", _block(start, instructions=body.strip()), start)
    return tree


def _front_matter(path: str, text: str, limits: Limits, report: Report) -> Map:
    def quoted(found: re.Match[str]) -> str:
        return "description: '{}'".format(found[1].strip().replace("'", "''"))

    # Other readers of SKILL.md take a description with a colon or a # in it as it stands.
    trees = parse_yaml(path, _BARE_DESCRIPTION.sub(quoted, text), limits, report)
    if len(trees) != 1 or not isinstance(trees[0], Map):
        raise rejected(Place(path), 'the front matter must be keys, such as "name: review-code".')
    return trees[0]


def _metadata(front: Map, folder: str) -> Map:
    """What SkillSpec has no key for becomes a label."""
    given = front.get("metadata") or Map(front.place)
    if not isinstance(given, Map):
        raise rejected(front.places["metadata"], '"metadata" must be a block of keys.')
    metadata, labels = _block(front.place, name=folder), Map(given.place)
    for source, keys in ((given, given), (front, (*_OF_METADATA, *_AS_LABELS))):
        for key in filter(source.get, keys):
            (metadata if key in keys_of(SkillMetadataSpec) else labels).take(source, key)
    if isinstance(written := metadata.get("labels") or Map(given.place), Map):
        metadata.put("labels", labels.overlaid(written), given.place)
    return metadata


def _block(place: Place, **keys: str | list[str]) -> Map:
    block = Map(place)
    for key, value in keys.items():
        if isinstance(value, str):
            block.put(key, Text(value, place), place)
        else:
            block.put(key, Items(place, (Text(each, place) for each in value)), place)
    return block
