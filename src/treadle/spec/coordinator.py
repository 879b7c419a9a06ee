"""A workflow that is a team of agents who message each other, in both of Loom's layouts."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import Annotated, Literal

from msgspec import Struct
from pydantic import Field

from treadle.spec.conform import check_keys, conform
from treadle.spec.fields import ANY_CASE, Count, FreeForm, NoEffect, Spec
from treadle.spec.problems import Place, Report, did_you_mean, rejected
from treadle.spec.tree import Items, Map, Text, locate

MOST_MEMBERS = 50
_NAME = re.compile(r"\w[\w .-]{0,99}(?<! )")  # it stands in the heading of a message
_IN_ITS_FILE = NoEffect("a member is a copy of the agent that `agent` names")
_OLDER_KEYS = ("description", "system_prompt", "llm", "tools")


class TeamMemberSpec(Spec):
    name: str = Field(description="Its role. The agent is called `<workflow>:<name>`.")
    agent: str = Field(description="The agent that it is a copy of: its file's stem, or its name.")
    description: str = Field("", description="What its teammates are told about it.")
    role: Annotated[str, NoEffect("`name` is its role, and `description` tells of it")] = ""
    path: Annotated[str, _IN_ITS_FILE] = ""
    system_prompt: Annotated[str, _IN_ITS_FILE] = ""
    prompt_template: Annotated[str, _IN_ITS_FILE] = ""


class TeamTalkSpec(Spec):
    topic: str = Field("", description="That all members hear. Default: the workflow's name.")
    pattern: Annotated[Literal["peer-to-peer-pub-sub", "hub-and-spoke"], ANY_CASE] = Field(
        "peer-to-peer-pub-sub", description="With `hub-and-spoke`, members reach only the hub."
    )
    hub: str = Field("", description="A member's name. Default: the entrypoint.")
    entrypoint: str = Field("", description="If given, the same as `spec.entrypoint`.")


class TeamConfigSpec(Spec):
    max_workflow_turns: Count | None = Field(
        None, description="Lowers the server's `communication.messages_per_turn`."
    )
    timeout_seconds: Annotated[int, NoEffect("each member's own limits its turns")] = 0


class CoordinatorSpec(Spec):
    entrypoint: str = Field(description="The name of the member that users talk to.")
    agents: tuple[TeamMemberSpec, ...] = Field(description="The members.")
    communication: TeamTalkSpec = TeamTalkSpec()
    config: TeamConfigSpec = TeamConfigSpec()
    observability: Annotated[FreeForm | None, NoEffect("each member's own counts")] = None


@dataclass(frozen=True)
class Team:
    """As one of its members sees it. All names are those of agents."""

    coordinator: str  # which has the workflow's name
    members: Mapping[str, tuple[str, str]]  # the role and the description of each
    topic: str
    hub: str = ""
    most_messages: int | None = None
    me: str = ""

    @property
    def is_led_by_me(self) -> bool:
        return self.me == self.coordinator

    @property
    def reachable(self) -> list[str]:
        if self.hub not in ("", self.me):
            return list(dict.fromkeys(n for n in (self.hub, self.coordinator) if n != self.me))
        return [name for name in self.members if name != self.me]


class Seat(Struct, frozen=True):
    name: Text
    team: Team
    body: Map  # keys of an agent, which win over those of the one that it copies
    copies: Text | None = None


def is_coordinator(spec: Map) -> bool:
    return "type" not in spec and ("entrypoint" in spec or "agents" in spec)


def is_older_layout(tree: Map) -> bool:
    return isinstance(tree.get("workflow"), Map) and not {"apiVersion", "kind", "agent"} & {*tree}


def seats_of(name: Text, described: Map, spec: Map, report: Report) -> list[Seat]:
    """`described` has the keys that the workflow gives its coordinator. Raises SpecError."""
    keys = conform(spec, CoordinatorSpec, None, report)
    talk, roles = keys.communication, [each.name for each in keys.agents]
    places = [locate(spec, ["agents", index, "name"])[1] for index in range(len(roles))]
    _check_names(name, roles, places, spec.place)
    named = {("entrypoint",): keys.entrypoint, ("communication", "hub"): talk.hub}
    for path, role in named.items():
        if role and role not in roles:
            hint = did_you_mean(role, roles) or ' Give the "name" of one of "agents".'
            raise rejected(locate(spec, path)[1], f'no member is called "{role[:100]}".{hint}')
    place = locate(spec, ["communication"])[1]
    if talk.entrypoint not in ("", keys.entrypoint):
        report.warn(place, '"communication.entrypoint" has no effect: "spec.entrypoint" counts.')
    if talk.hub and talk.pattern != "hub-and-spoke":
        report.warn(place, '"hub" has no effect without "pattern: hub-and-spoke".')
    if not (talk.topic.isprintable() and len(talk.topic) <= 200) or "]" in talk.topic:
        raise rejected(place, 'a topic is one line of at most 200 characters, with no "]".')
    names = {role: str(name) if role == keys.entrypoint else f"{name}:{role}" for role in roles}
    team = Team(
        str(name),
        {names[each.name]: (each.name, each.description) for each in keys.agents},
        talk.topic or str(name),
        names[talk.hub or keys.entrypoint] if talk.pattern == "hub-and-spoke" else "",
        keys.config.max_workflow_turns,
    )
    seats = []
    for index, (member, place) in enumerate(zip(keys.agents, places, strict=True)):
        body = Map(place)
        if member.description:
            body.put("description", Text(member.description, place), place)
        if member.name == keys.entrypoint:
            body = body.overlaid(described)
        copies = Text(member.agent, locate(spec, ["agents", index, "agent"])[1])
        seats.append(_seat(names[member.name], team, body, copies))
    return seats


def older_seats(tree: Map, report: Report) -> list[Seat]:
    """The file's stem is the name, and a member's `role` is its prompt. Raises SpecError."""
    name, flow = Text(PurePosixPath(tree.place.file).stem, tree.place), tree["workflow"]
    assert isinstance(flow, Map)
    check_keys(tree, ("name", "workflow", *_OLDER_KEYS), report)
    check_keys(flow, ("pattern", "agents"), report)
    if tree.get("name") not in (None, name):
        report.warn(tree.places["name"], f'in this layout the name is the file\'s: "{name}".')
    if "pattern" in flow:
        report.warn(flow.places["pattern"], '"pattern" has no effect: the coordinator decides.')
    listed, place = locate(flow, ["agents"])
    members = [m for m in listed if isinstance(m, Map)] if isinstance(listed, Items) else []
    texts = (member.get(key) for member in members for key in ("name", "role"))
    is_all = isinstance(listed, Items) and len(listed) == len(members)
    if not (is_all and all(isinstance(text, Text) for text in texts)):
        raise rejected(place, '"agents" must list members, each with a "name" and a "role".')
    roles = [str(member["name"]) for member in members]
    _check_names(name, roles, [member.place for member in members], place)
    bodies = {str(name): tree.without(*(key for key in tree if key not in _OLDER_KEYS))}
    described = {str(name): (str(name), "")}
    for role, member in zip(roles, members, strict=True):
        check_keys(member, ("name", "role", "tools"), report)
        body = bodies[f"{name}:{role}"] = member.without(*(k for k in member if k != "tools"))
        body.take(member, "role", named="system_prompt")
        if "llm" in tree:
            body.take(tree, "llm")
        described[f"{name}:{role}"] = role, str(member["role"])
    report.raise_errors()
    team = Team(str(name), described, str(name))
    return [_seat(each, team, body) for each, body in bodies.items()]


def _seat(name: str, team: Team, body: Map, copies: Text | None = None) -> Seat:
    body.put("name", text := Text(name, body.place), body.place)
    return Seat(text, replace(team, me=name), body, copies)


def _check_names(name: Text, roles: Sequence[str], places: Sequence[Place], place: Place) -> None:
    if not 0 < len(roles) <= MOST_MEMBERS:
        raise rejected(place, f'"agents" must list 1 to {MOST_MEMBERS} members.')
    for each, where in zip((name, *roles), (name.place, *places), strict=True):
        if not _NAME.fullmatch(each):
            problem = "a name in a team has up to 100 letters, digits, spaces and the signs _ . -"
            raise rejected(where, f"{problem}. Rename it.")
    for index, role in enumerate(roles):
        if role in roles[:index]:
            raise rejected(places[index], f'two members are called "{role}". Rename one.')
