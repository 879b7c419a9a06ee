"""Compiling agent files in memory, as the server would."""

import errno
from pathlib import Path

from treadle.app import make_compiler, make_toolbox
from treadle.providers.selection import Providers
from treadle.registry.live_settings import LiveSettings
from treadle.spec.settings import load_settings


def survey(files, **environ):
    files = files if isinstance(files, dict) else {"agents/a.yaml": files}
    files = {path: text.encode() if isinstance(text, str) else text for path, text in files.items()}
    environ["OPENAI_BASE_URL"] = "http://127.0.0.1:1/v1"  # never called
    settings = load_settings(Path("/nonexistent"), environ=environ)
    compiler = make_compiler(
        settings,
        Providers(settings.spec, environ, settings.root),
        make_toolbox(LiveSettings(settings), None),
    )
    definitions = {path: data for path, data in files.items() if path.endswith(".yaml")}
    return compiler.survey(definitions, lambda path: files.get(path, errno.ENOENT))


def built(files, **environ):
    found = survey(files, **environ)
    assert found.rejections == []
    (only,) = found.built.values()
    return only


def spec(files, **environ):
    return built(files, **environ).definition.spec


def problems(files, **environ):
    return [str(problem) for problem in sorted(survey(files, **environ).problems())]
