"""Running a project's checks with no server, in a store that is thrown away."""

import secrets
import tempfile
import time
from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from treadle.app import running
from treadle.core.agents import CheckResult
from treadle.core.errors import Code, TreadleError
from treadle.core.tasks import all_of
from treadle.registry.compiler import Built, Survey
from treadle.runtime.building.deployment import Deployment
from treadle.runtime.engine import Engine
from treadle.runtime.releasing.checking import Checker
from treadle.spec.problems import Place, did_you_mean
from treadle.spec.settings import Settings
from treadle.spec.storage import StorageSpec


class Outcome(NamedTuple):
    agent: str
    name: str
    place: Place
    result: CheckResult | None  # None if there is no verdict
    error: str = ""  # why not


async def check_project(
    settings: Settings, wanted: Sequence[str], only: Collection[str], patience: float
) -> list[Outcome]:
    """`wanted` are agents' names and files' paths in the project; none means all.

    An outage is retried for `patience` seconds. Raises StartupError or TreadleError.
    """
    async with _engine(settings) as engine:
        survey, checker = engine.registry.survey, Checker(engine.trials, engine.visits)
        _require_known(survey, wanted)

        def is_wanted(name: str, file: str) -> bool:
            return not wanted or name in wanted or file in wanted

        rejected = [
            Outcome(
                each.likely_name, "its file", errors[0].place, None, "\n".join(map(str, errors))
            )
            for each in survey.rejections
            if is_wanted(each.likely_name, each.file)
            and (errors := [problem for problem in each.problems if not problem.is_warning])
        ]
        return rejected + await all_of(
            _check(checker, built, position, patience)
            for name, built in sorted(survey.built.items())
            if is_wanted(name, built.revision.entry)
            for position, case in enumerate(built.definition.shown.checks)
            if not only or case.name in only
        )


@asynccontextmanager
async def _engine(settings: Settings) -> AsyncIterator[Engine]:
    """Nothing is served, so no schedule runs, and no revision is checked unasked."""
    with tempfile.TemporaryDirectory(prefix="treadle-") as data:
        apart = replace(
            settings,
            data=Path(data),
            environ={**settings.environ, "TREADLE_DB_KEY": secrets.token_hex(32)},
            spec=settings.spec.model_copy(update={"storage": StorageSpec()}),
        )
        async with running(apart) as engine:
            yield engine


def _require_known(survey: Survey[Deployment], wanted: Sequence[str]) -> None:
    known = {name for built in survey.built.values() for name in (built.name, built.revision.entry)}
    known |= {name for each in survey.rejections for name in (each.likely_name, each.file)}
    for name in wanted:
        if name not in known:
            message = f'The project has no agent or file of one called "{name}".'
            raise TreadleError(Code.NOT_FOUND, message + did_you_mean(name, known))


async def _check(
    checker: Checker, built: Built[Deployment], position: int, patience: float
) -> Outcome:
    name, place = (
        built.definition.shown.checks[position].name,
        built.definition.place("checks", position),
    )
    outages: list[float] = []

    def on_outage(error: TreadleError) -> None:
        outages.append(time.monotonic())
        if outages[-1] - outages[0] >= patience:
            raise error

    try:
        return Outcome(built.name, name, place, await checker.check(built, position, on_outage))
    except TreadleError as error:
        return Outcome(built.name, name, place, None, f"No verdict: {error.message}")
