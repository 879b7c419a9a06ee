"""A server's settings, with where they came from."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from treadle.spec.problems import Problem, Report
from treadle.spec.server import ServerSpec
from treadle.spec.server_reader import find_server_file, load_server_spec


@dataclass(frozen=True)
class Settings:
    root: Path
    data: Path
    config: Path | None  # the file that was asked for, if any was
    flags: Mapping[str, str]
    environ: Mapping[str, str]
    spec: ServerSpec
    warnings: tuple[Problem, ...]

    @property
    def file(self) -> Path | None:
        return self.config or find_server_file(self.root)


def load_settings(
    root: Path,
    data: Path | None = None,
    config: Path | None = None,
    flags: Mapping[str, str] | None = None,
    environ: Mapping[str, str] = os.environ,
) -> Settings:
    """Raises SpecError."""
    report, flags = Report(), flags or {}
    spec = load_server_spec(config or find_server_file(root), environ, flags, report)
    # Links stay as they are: one that is pointed elsewhere later is a deployment.
    root = Path(os.path.abspath(root))
    data = (data or root / ".treadle").absolute()
    return Settings(root, data, config, flags, environ, spec, report.problems)
