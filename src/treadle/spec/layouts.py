"""The k8s-style and the legacy layout, reduced to one form."""

import re
from dataclasses import dataclass
from pathlib import PurePosixPath

from msgspec import Struct

from treadle.spec.agent import AgentSpec
from treadle.spec.conform import check_keys, homes
from treadle.spec.coordinator import Seat, is_coordinator, is_older_layout, older_seats, seats_of
from treadle.spec.decoding import decode
from treadle.spec.limits import Limits
from treadle.spec.problems import Place, Problem, Report, SpecError, did_you_mean, rejected
from treadle.spec.tree import Items, Map, Node, Text, describe
from treadle.spec.yaml_file import parse_yaml

TOP_KEYS = ("apiVersion", "kind", "metadata", "spec", "extends", "parameters")
LABEL_KEYS = ("version", "role", "workflow")
METADATA_KEYS = ("name", "description", "labels", *LABEL_KEYS)
_KINDS = ("Agent", "AgentTemplate")
_KINDS_NOT_SERVED = ("tool",)
# Keys in a workflow's spec.
_OF_ITS_AGENT = ("budget", "orchestrator_llm", "observability", "checks", "judge_llm", "rollout")
_RUN_SECONDS = "2592000"  # 30 days: its steps have limits of their own
_HOMES = {"skill": "skills", "skilllibrary": "skills", "patternlibrary": "patterns"}
# Loom's own files and messages put these keys one level off: (written, meant).
MISPLACED = (
    (("config", "max_context_tokens"), ("llm", "max_context_tokens")),
    (("config", "reserved_output_tokens"), ("llm", "reserved_output_tokens")),
    (("skills",), ("config", "skills")),
)
_NAME_LINE = re.compile(r"""^[ \t]{1,8}name:[ \t]*["']?([^\s"'#][^\n"'#]{0,199})""", re.MULTILINE)


class Document(Struct, frozen=True):
    """One agent or template, with `body` in the shape of AgentSpec."""

    is_template: bool
    name: Text | None
    body: Map
    extends: Text | None
    parameters: Node
    place: Place
    warnings: tuple[Problem, ...]
    workflow: Map | None = None  # the whole of it, if it is one. Callers take it for an agent.
    seat: Seat | None = None  # if it is a member of a coordinator's team


@dataclass(frozen=True)
class ParsedFile:
    documents: tuple[Document, ...]  # none if the file is rejected
    problems: tuple[Problem, ...]
    likely_name: str  # under which to list the file if it is rejected
    has_backend: bool = False

    @property
    def is_rejected(self) -> bool:
        return any(not problem.is_warning for problem in self.problems)


def parse_file(file: str, data: bytes, limits: Limits) -> ParsedFile:
    report, text, has_backend = Report(), "", False
    try:
        text = decode(file, data, limits)
        trees = parse_yaml(file, text, limits, report)
        if not trees:
            raise rejected(Place(file), "the file is empty. Write an agent in it, or delete it.")
        has_backend = any(map(is_backend, trees))
        others = (tree for tree in trees if not is_backend(tree))
        documents = tuple(each for tree in others for each in _documents(tree, report))
    except SpecError as error:
        report.add(error.problems)
        documents = ()
    name = _NAME_LINE.search(text)
    likely_name = name[1].strip() if name else PurePosixPath(file).stem
    return ParsedFile(documents, report.problems, likely_name, has_backend)


def is_backend(tree: Node) -> bool:
    """Such a document is read when an agent names its file."""
    kind = tree.get("kind") if isinstance(tree, Map) else None
    return isinstance(kind, Text) and kind.lower() == "backend"


def _documents(tree: Node, report: Report) -> list[Document]:
    if isinstance(tree, Map) and str(tree.get("kind")).lower() == "workflow":
        for key in filter(tree.get, ("extends", "parameters")):
            report.warn(tree.places[key], f'"{key}" has no effect: a workflow has no template.')
        is_team = is_coordinator(_block(tree, "spec", required=True))
        return _team(tree, report) if is_team else [_workflow(tree)]
    if isinstance(tree, Map) and is_older_layout(tree):
        return _seated(older_seats(tree, report), report)
    return list(filter(None, [_document(tree, report)]))


def _team(tree: Map, report: Report) -> list[Document]:
    if not _block(tree, "metadata").get("name"):
        raise rejected(tree.place, 'the workflow has no name. Add "metadata.name".')
    if "schedule" in tree:
        report.warn(tree.places["schedule"], '"schedule" has no effect: it needs a typed workflow.')
    bare = tree.without("schedule")
    bare["spec"] = Map(tree.place)
    name, described = _k8s_style(bare, False, report)
    assert name is not None
    return _seated(seats_of(name, described, _block(tree, "spec"), report), report)


def _seated(seats: list[Seat], report: Report) -> list[Document]:
    bodies = [_canonical(seat.body, report) for seat in seats]
    return [
        Document(False, seat.name, body, None, None, seat.name.place, (), seat=seat)
        for seat, body in zip(seats, bodies, strict=True)
    ]


def _workflow(tree: Map) -> Document:
    report, spec = Report(), _block(tree, "spec", required=True)
    if not _block(tree, "metadata").get("name"):
        raise rejected(tree.place, 'the workflow has no name. Add "metadata.name".')
    check_keys(tree, (*TOP_KEYS, "schedule"), slips := Report())
    slips.raise_errors()
    own, config = spec.without(*(key for key in spec if key not in _OF_ITS_AGENT)), Map(spec.place)
    config.put("timeout_seconds", Text(_RUN_SECONDS, spec.place), spec.place)
    own.put("config", config, spec.place)
    as_agent, whole = tree.without("schedule"), tree.without()
    as_agent["spec"], whole["spec"] = own, spec.without(*_OF_ITS_AGENT)
    name, body = _k8s_style(as_agent, False, report)
    assert name is not None
    return Document(False, name, body, None, None, name.place, report.problems, whole)


def _document(tree: Node, file_report: Report) -> Document | None:
    assert tree is not None
    if not isinstance(tree, Map):
        raise rejected(
            tree.place,
            f'an agent is a block of keys, not {describe(tree)}. Start with "apiVersion: loom/v1".',
        )
    report = Report()
    if "agent" in tree and not tree.get("apiVersion"):
        check_keys(tree, ("agent", "apiVersion"), report, homes(AgentSpec, "agent"))
        is_template, top, body = False, Map(tree.place), _block(tree, "agent", required=True)
        name = _text(body, "name")
    else:
        kind = _text(tree, "kind") or Text("Agent", tree.place)
        if home := _HOMES.get(kind.lower()):
            file_report.warn(kind.place, f'"kind: {kind}" is not read here. Move it to {home}/.')
            return None
        if kind.lower() in _KINDS_NOT_SERVED:
            file_report.warn(kind.place, f'this version does not serve "kind: {kind}".')
            return None
        if kind.lower() not in map(str.lower, _KINDS):
            known = (*_KINDS, "Workflow", "Backend")
            hint = did_you_mean(kind, known) or f" Use one of: {', '.join(known)}."
            raise rejected(kind.place, f"unknown kind {describe(kind)}.{hint}")
        is_template, top = kind.lower() == "agenttemplate", tree
        name, body = _k8s_style(tree, is_template, report)
    for key in ("extends", "parameters"):
        if key in body:
            top = top.without()
            _set_once(top, key, body, key)
    body = _canonical(body.without("extends", "parameters"), report)
    report.raise_errors()
    place = name.place if name else tree.place
    extends, parameters = _text(top, "extends"), top.get("parameters")
    return Document(is_template, name, body, extends, parameters, place, report.problems)


def _k8s_style(tree: Map, is_template: bool, report: Report) -> tuple[Text | None, Map]:
    check_keys(tree, TOP_KEYS, report, homes(AgentSpec, "spec"))
    metadata = _block(tree, "metadata")
    check_keys(metadata, METADATA_KEYS, report, homes(AgentSpec, "spec"))
    report.raise_errors()
    # A file that was cut off before its spec must not go live as an agent without a prompt.
    body = _block(tree, "spec", required=not tree.get("extends")).without()
    name = _text(metadata, "name")
    if is_template:
        if name is None:
            raise rejected(metadata.place, 'the template has no name. Add "metadata.name".')
        return name, body
    if name is None and not (body.get("name") or tree.get("extends") or body.get("extends")):
        raise rejected(metadata.place, 'the agent has no name. Add "metadata.name".')
    for key in ("name", "description"):
        if metadata.get(key):
            body.take(metadata, key)
    labels = _block(body, "metadata").overlaid(_block(metadata, "labels"))
    for key in LABEL_KEYS:
        if key in metadata:
            labels.take(metadata, key)
    body.put("metadata", labels, metadata.place)
    return name or _text(body, "name"), body


def _canonical(body: Map, report: Report) -> Map:
    """Where there are two ways to write something, pick AgentSpec's."""
    if "behavior" in body:
        _set_once(body, "config", body, "behavior")
        body = body.without("behavior")
    if isinstance(names := body.get("tools"), Items):
        for item in names:
            if item is not None and not isinstance(item, Text):
                report.warn(
                    item.place,
                    'only names count in a list of "tools". Use tools.custom or tools.mcp.',
                )
        tools = Map(names.place)
        builtin = Items(names.place, (item for item in names if isinstance(item, Text)))
        tools.put("builtin", builtin, body.places["tools"])
        body["tools"] = tools
    for (*parent, key), (home, _) in MISPLACED:
        source = _block(body, parent[0]) if parent else body
        if key in source:
            target = _block(body, home).without()
            _set_once(target, key, source, key)
            body.put(home, target, body.places.get(home, source.places[key]))
            if parent:
                body[parent[0]] = source.without(key)
            else:
                body = body.without(key)
    return body


def _set_once(target: Map, key: str, source: Map, written: str) -> None:
    if target.get(key) is not None:
        raise rejected(
            source.places[written],
            f'"{written}" sets what "{key}" at {target.places[key]} sets. Keep one of them.',
        )
    target.take(source, written, named=key)


def _block(parent: Map, key: str, *, required: bool = False) -> Map:
    node, place = parent.get(key), parent.places.get(key, parent.place)
    if isinstance(node, Map):
        return node
    if node is not None:
        raise rejected(place, f'"{key}" must be a block of keys, not {describe(node)}.')
    if required:
        raise rejected(
            place, f'"{key}" is missing or empty. Indent keys such as "system_prompt" under it.'
        )
    return Map(place)


def _text(parent: Map, key: str) -> Text | None:
    node = parent.get(key)
    if node is None or isinstance(node, Text):
        return node or None
    raise rejected(parent.places[key], f'"{key}" must be text, not {describe(node)}.')
