"""ListSkills."""

from treadle._proto.treadle.v1 import library_pb2 as pb
from treadle.api.rpcs.calls import Call, page_of
from treadle.core.text import shorten
from treadle.knowledge.skills.skills import Skills
from treadle.runtime.engine import Engine
from treadle.spec.skill_files import Skill

_PROBLEMS_SHOWN = 100


class SkillRpcs:
    def __init__(self, engine: Engine) -> None:
        self._registry = engine.registry

    async def ListSkills(self, request: pb.ListSkillsRequest, call: Call) -> pb.ListSkillsResponse:
        registry, library = self._registry, self._registry.survey.skills
        unbound = () if request.agent else library.items.values()
        listed = {(skill.name, skill.path): _message(skill) for skill in unbound}
        for slot in [registry.find(request.agent)] if request.agent else registry.listed():
            skills = Skills.among(slot.live.agent.faculties) if slot.live else None
            for name, each in skills.bound.items() if skills else ():
                message = listed.setdefault((name, each.skill.path), _message(each.skill))
                message.agents[slot.name] = each.mode
        problems = sorted(library.warnings())[:_PROBLEMS_SHOWN]
        return pb.ListSkillsResponse(
            skills=page_of(listed[key] for key in sorted(listed)),
            problems=[shorten(f"{each.place}: {each.message}", 1_000) for each in problems],
        )


def _message(skill: Skill) -> pb.Skill:
    about = skill.spec.metadata
    return pb.Skill(
        name=skill.name,
        description=shorten(about.description or about.title, 1_024),
        version=about.version,
        file=skill.path,
        trigger=skill.spec.trigger.mode,
        risk_level=about.risk_level,
        labels=skill.labels,
    )
