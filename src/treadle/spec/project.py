"""Resolving the documents of a project into complete agent definitions."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import PurePosixPath

from treadle.spec.agent import AgentSpec
from treadle.spec.conform import check_partial, conform
from treadle.spec.coordinator import Team
from treadle.spec.layouts import Document, ParsedFile
from treadle.spec.problems import Place, Problem, Report, SpecError, did_you_mean, rejected
from treadle.spec.sources import Sources
from treadle.spec.templates import declarations, lineage, merged_body, with_parameters
from treadle.spec.tree import Map, Text, locate
from treadle.spec.variables import Expansion
from treadle.spec.workflow import Workflow, read_workflow


@dataclass(frozen=True)
class Definition:
    """An agent with its templates, parameters, variables and prompt file applied."""

    spec: AgentSpec
    shown: AgentSpec  # with no variable expanded
    tree: Map
    workflow: Workflow | None = None  # that its turns run
    team: Team | None = None  # of which it is a member

    @property
    def is_workflow(self) -> bool:
        return self.workflow is not None or bool(self.team and self.team.is_led_by_me)

    def place(self, *path: str | int) -> Place:
        return locate(self.tree, path)[1]


class Project:
    """The parsed YAML files of a folder or of a stored revision."""

    def __init__(self, files: Mapping[str, ParsedFile]) -> None:
        self.files = files
        self._templates: dict[str, list[Document]] = {}
        for document in self.documents():
            if document.is_template:
                self._templates.setdefault(str(document.name), []).append(document)

    def documents(self) -> Iterator[Document]:
        for path in sorted(self.files):
            yield from self.files[path].documents

    def define(self, document: Document, sources: Sources, report: Report) -> Definition:
        """Raises SpecError, with everything in `report`, if the agent is not valid."""
        chain, seat = lineage(document, self._find_template), document.seat
        if seat and seat.copies:
            chain = [*lineage(self._find_agent(seat.copies), self._find_template), document]
        for link in reversed(chain):
            sources.add(link.place.file)
            report.add(link.warnings)
        variables = with_parameters(chain, sources.variables, report)
        report.raise_errors()
        tree = merged_body(chain)
        spec = shown = conform(tree, AgentSpec, variables, report)
        if "${" in repr((tree, variables.parameters)):
            shown = conform(tree, AgentSpec, variables, Report(), reveal=False)
        if spec.system_prompt_file:
            text = sources.text(spec.system_prompt_file, locate(tree, ["system_prompt_file"])[1])
            spec = _after(Expansion(variables, report).expand(text, prose=True), spec)
            shown = _after(
                Expansion(variables, report).expand(text, prose=True, reveal=False), shown
            )
            report.raise_errors()
        if (whole := document.workflow) and isinstance(flow := whole["spec"], Map):
            return Definition(spec, shown, tree, read_workflow(flow, whole.get("schedule"), report))
        return Definition(spec, shown, tree, team=seat.team if seat else None)

    def agents_called(self, reference: str) -> list[Document]:
        """Those that a member of a team may copy: by their file's stem, as in Loom, or by name."""
        agents = self._agents()
        named = [each for each in agents if each.name == reference]
        filed = [each for each in agents if _has_stem(each.place.file, reference)]
        return [each for each in filed if each.name == reference] or filed or named

    def check_template(self, document: Document) -> tuple[Problem, ...]:
        report = Report()
        report.add(document.warnings)
        try:
            assert document.name is not None
            self._find_template(document.name)
            declarations(lineage(document, self._find_template), report)
        except SpecError as error:
            report.add(error.problems)
        try:
            check_partial(document.body, AgentSpec, report)
        except SpecError as error:
            report.add(error.problems)
        return report.problems

    def _agents(self) -> list[Document]:
        return [d for d in self.documents() if not (d.is_template or d.workflow or d.seat)]

    def _find_agent(self, reference: Text) -> Document:
        found = self.agents_called(reference)
        for path, file in self.files.items():
            is_meant = _has_stem(path, reference) or (not found and file.likely_name == reference)
            if file.is_rejected and is_meant:
                raise SpecError(*file.problems)
        if len(found) > 1:
            problem = f'"{reference}" may mean the agent at {found[0].place} or {found[1].place}.'
            raise rejected(reference.place, f"{problem} Give a name that only one has.")
        if not found:
            names = [str(each.name) for each in self._agents()]
            hint = did_you_mean(reference, names) or " Give its name, or its file's stem."
            raise rejected(reference.place, f'no file defines an agent "{reference}".{hint}')
        return found[0]

    def _find_template(self, name: Text) -> Document:
        found = self._templates.get(name, [])
        if len(found) > 1:
            raise rejected(
                found[1].place,
                f'the template "{name}" is already defined at {found[0].place}. Rename one.',
            )
        if found:
            return found[0]
        for file in self.files.values():
            if file.is_rejected and file.likely_name == name:
                raise SpecError(*file.problems)
        hint = did_you_mean(name, self._templates) or " Templates live in agents/ or templates/."
        raise rejected(name.place, f'there is no template "{name}".{hint}')


def _has_stem(path: str, stem: str) -> bool:
    return path.startswith("agents/") and PurePosixPath(path).stem == stem


def _after(shared_prompt: str, spec: AgentSpec) -> AgentSpec:
    prompt = f"{shared_prompt.strip()}\n\n{spec.system_prompt}".strip()
    return spec.model_copy(update={"system_prompt": prompt})
