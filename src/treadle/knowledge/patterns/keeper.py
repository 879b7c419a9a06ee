"""Giving an agent its patterns."""

from treadle.knowledge.faculty import Blueprint, Faculty, Keeper
from treadle.knowledge.patterns.library import index_of, library_of
from treadle.knowledge.patterns.patterns import Patterns
from treadle.knowledge.skills.binding import bind, skill_keys
from treadle.spec.patterns import PatternsSpec


class PatternKeeper(Keeper):
    def faculty(self, blueprint: Blueprint) -> Faculty | None:
        """An agent that asks for none still has those that its skills point to."""
        spec = blueprint.definition.spec
        keys = spec.config.patterns or (PatternsSpec() if spec.pattern_folder else None)
        keys = keys if keys and keys.enabled else None
        has_all, skills = keys or blueprint.lists("load_pattern"), skill_keys(blueprint)
        bound = bind(blueprint, skills).values() if skills and not has_all else ()
        references = [name for each in bound for name in each.skill.spec.pattern_refs]
        if not (has_all or references):
            return None
        library = library_of(blueprint)
        patterns = library.items
        if not has_all:
            index = index_of(patterns.values())
            patterns = {each.name: each for name in references for each in index.get(name, ())}
        paths = {pattern.path for pattern in patterns.values()}
        blueprint.sources.files |= {path: library.files[path] for path in paths}
        blueprint.report.add(library.warnings(paths))
        if has_all and not patterns:
            place = blueprint.definition.place("config", "patterns")
            blueprint.report.warn(place, f"there is no pattern in {library.folder}/. Add one.")
        return Patterns(self.site, library, patterns, keys) if patterns or has_all else None
