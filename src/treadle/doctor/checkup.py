"""All the checks, in the order in which a server would meet their subjects."""

import asyncio
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path

from treadle.doctor.access import check_authentication, check_tls
from treadle.doctor.findings import Finding, from_message
from treadle.doctor.models import Use, check_models
from treadle.doctor.programs import check_mcp_commands, check_sandbox
from treadle.doctor.storage import check_storage
from treadle.providers.selection import Providers, UnknownProvider
from treadle.registry.compiler import Survey
from treadle.runtime.building.deployment import Deployment
from treadle.spec.problems import Problem, SpecError
from treadle.spec.settings import Settings, load_settings
from treadle.spec.variables import secrets_of
from treadle.survey import survey_project

_SECRET_NAME = re.compile(r"(KEY|TOKEN|SECRET|PASSWORD)$", re.IGNORECASE)
_SHORTEST_SECRET = 8  # hiding shorter values would garble ordinary words


def examine(
    root: Path, data: Path | None, config: Path | None, flags: Mapping[str, str] | None = None
) -> Iterator[Finding]:
    """Blocks, and yields each finding as soon as it is made."""
    try:
        settings = load_settings(root, data, config, flags)
    except SpecError as error:
        yield from _file_findings("settings", error.problems)
        fix = "Correct them, and run `treadle doctor` again."
        yield Finding("settings", "error", "Nothing else can be checked without settings.", fix)
        return
    secrets = _secrets(settings)
    for finding in _findings(settings):
        message, fix = finding.message, finding.fix
        for secret in secrets:  # which a file may have expanded into a name or a path
            message, fix = message.replace(secret, "[hidden]"), fix.replace(secret, "[hidden]")
        yield finding._replace(message=message, fix=fix)


def _findings(settings: Settings) -> Iterator[Finding]:
    source = f"{settings.file} is valid." if settings.file else "There is no file: defaults apply."
    yield Finding("settings", "ok", source)
    yield from _file_findings("settings", settings.warnings)
    yield from check_storage(settings)
    yield from check_tls(settings)
    yield from check_authentication(settings)
    try:
        default = Providers(settings.spec, settings.environ, settings.root).check()
    except UnknownProvider as error:
        yield from_message("model", "error", str(error), "Correct it.")
        return
    survey = survey_project(settings)
    uses = _uses(survey)
    yield from _agent_findings(survey, {use.model.problem for use in uses.values()})
    uses.setdefault(default.label, Use(default, []))
    yield from asyncio.run(check_models(list(uses.values())))
    yield check_sandbox(settings, [built.definition.spec for built in survey.built.values()])
    yield from check_mcp_commands(settings)


def _uses(survey: Survey[Deployment]) -> dict[str, Use]:
    uses: dict[str, Use] = {}
    for name, built in survey.built.items():
        for label, model in {model.label: model for model in built.agent.models}.items():
            uses.setdefault(label, Use(model, [])).agents.append(name)
    return uses


def _agent_findings(survey: Survey[Deployment], told_later: set[str | None]) -> Iterator[Finding]:
    if count := len(survey.built):
        yield Finding(
            "agents", "ok", "1 agent is valid." if count == 1 else f"{count} agents are valid."
        )
    elif not survey.rejections:
        fix = "Run `treadle init`, or name the project's folder with --dir."
        yield Finding("agents", "warning", "There is no agent file in agents/.", fix)
    problems = (each for each in survey.problems() if each.message not in told_later)
    yield from _file_findings("agents", problems)


def _file_findings(check: str, problems: Iterable[Problem]) -> Iterator[Finding]:
    for problem in sorted(problems):
        yield from_message(
            check,
            "warning" if problem.is_warning else "error",
            f"{problem.place}: {problem.message}",
            "Correct or remove it.",
        )


def _secrets(settings: Settings) -> list[str]:
    named = {**settings.environ, **dict(settings.spec.llm), **dict(settings.spec.storage.sqlite)}
    pairs = [*named.items(), *(pair for entry in settings.spec.providers for pair in entry)]
    values: Iterable[str] = (
        str(value).strip() for name, value in pairs if _SECRET_NAME.search(name)
    )
    values = chain(values, secrets_of(settings.spec.storage, settings.environ))
    return sorted((each for each in values if len(each) >= _SHORTEST_SECRET), key=len, reverse=True)
