"""Which skills of its folder an agent has, and on what terms."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase

from treadle.knowledge.faculty import Blueprint
from treadle.spec.decoding import decode
from treadle.spec.library import Library
from treadle.spec.problems import Place, SpecError, did_you_mean
from treadle.spec.skill_files import Skill
from treadle.spec.skills import MANAGE_SKILLS, SkillBindingSpec, SkillsSpec, version_key

_MAX_REFERENCES = 200


@dataclass(frozen=True, eq=False)
class Bound:
    skill: Skill
    mode: str  # eager, lazy or always
    priority: int
    references: Mapping[str, str]  # their texts, by name

    @property
    def name(self) -> str:
        return self.skill.name

    @property
    def is_always(self) -> bool:
        return self.mode == "always"

    @property
    def stays(self) -> bool:
        return self.is_always or self.skill.spec.sticky

    @property
    def commands(self) -> list[str]:
        written = (self.name, *self.skill.spec.trigger.slash_commands)
        return list(dict.fromkeys(f"/{each.strip().lstrip('/').lower()}" for each in written))


def skill_keys(blueprint: Blueprint) -> SkillsSpec | None:
    keys = blueprint.definition.spec.config.skills
    keys = keys or (SkillsSpec() if blueprint.lists(MANAGE_SKILLS) else None)
    return keys if keys and keys.enabled else None


def bind(blueprint: Blueprint, keys: SkillsSpec) -> dict[str, Bound]:
    """The highest priority first. Their files become part of the revision."""
    sources, report, place = blueprint.sources, blueprint.report, blueprint.definition.place
    try:
        library = sources.skills(keys.skills_dir, place("config", "skills", "skills_dir"))
    except SpecError as error:  # Loom's files name a folder in the home directory
        for problem in error.problems:
            report.warn(problem.place, f"{problem.message} The agent has no skills until then.")
        return {}
    chosen: dict[str, SkillBindingSpec] = {}
    for binding, written_at in _bindings(blueprint, keys):
        named = [skill for name, skill in library.items.items() if fnmatchcase(name, binding.name)]
        fitting = [skill for skill in named if _fits(skill, binding)]
        if not fitting:
            report.warn(written_at, _why_none(binding, named, library))
        for skill in fitting:
            if skill.name not in chosen or binding.name == skill.name:  # a name beats a glob
                chosen[skill.name] = binding
    for index, pattern in enumerate(keys.disabled_skills):
        if not any(fnmatchcase(name, pattern) for name in library.items):
            written_at = place("config", "skills", "disabled_skills", index)
            report.warn(written_at, _why_none(SkillBindingSpec(name=pattern), [], library))
        chosen = {name: each for name, each in chosen.items() if not fnmatchcase(name, pattern)}
    report.add(library.warnings({library.items[name].path for name in chosen}))
    ordered = sorted(chosen, key=lambda name: (-chosen[name].priority, name))
    return {name: _bound(blueprint, library, library.items[name], chosen[name]) for name in ordered}


def _bindings(blueprint: Blueprint, keys: SkillsSpec) -> Iterator[tuple[SkillBindingSpec, Place]]:
    def place(*path: str | int) -> Place:
        return blueprint.definition.place("config", "skills", *path)

    for index, binding in enumerate(keys.bindings):
        yield binding, place("bindings", index)
    if keys.bindings and keys.enabled_skills:
        blueprint.report.warn(place("enabled_skills"), 'it has no effect beside "bindings".')
    elif keys.enabled_skills:
        for index, name in enumerate(keys.enabled_skills):
            yield SkillBindingSpec(name=name), place("enabled_skills", index)
    elif not keys.bindings:
        yield SkillBindingSpec(), place()


def _fits(skill: Skill, binding: SkillBindingSpec) -> bool:
    is_recent = version_key(skill.spec.metadata.version) >= version_key(binding.min_version)
    return is_recent and binding.label_match.items() <= skill.labels.items()


def _why_none(binding: SkillBindingSpec, named: list[Skill], library: Library[Skill]) -> str:
    if named:
        return f'no skill "{binding.name}" has those labels and that version, so none is bound.'
    which = "" if binding.name == "*" else f' "{binding.name}"'
    hint = did_you_mean(binding.name, library.items) or " `treadle skills add` puts one there."
    return f"there is no skill{which} in {library.folder}/.{hint}"


def _bound(
    blueprint: Blueprint, library: Library[Skill], skill: Skill, binding: SkillBindingSpec
) -> Bound:
    sources, texts = blueprint.sources, {}
    sources.files[skill.path] = library.files[skill.path]
    for number, (name, path) in enumerate(library.references(skill).items()):
        if number == _MAX_REFERENCES:
            blueprint.report.warn(Place(path), f"a skill has at most {number} files. Skipped.")
            break
        if blueprint.is_secret(path):
            blueprint.report.warn(Place(path), "it leads to the server's own files. Skipped.")
            continue
        try:
            texts[name] = decode(*sources.referenced(path, Place(path)), sources.limits)
        except SpecError as error:
            sources.files.pop(path, None)
            for problem in error.problems:
                blueprint.report.warn(problem.place, f"{problem.message} Skipped.")
    mode = "always" if skill.spec.trigger.mode == "always" else binding.mode
    return Bound(skill, mode, binding.priority, texts)
