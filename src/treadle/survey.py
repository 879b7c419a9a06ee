"""Building a project's agents as its server would, with no server. It runs their tool files."""

import sys
from contextlib import redirect_stdout

from treadle.app import make_compiler, make_toolbox
from treadle.providers.selection import Providers
from treadle.registry.compiler import Survey
from treadle.registry.folder import Folder
from treadle.registry.live_settings import LiveSettings
from treadle.runtime.building.deployment import Deployment
from treadle.spec.settings import Settings


def survey_project(settings: Settings) -> Survey[Deployment]:
    providers = Providers(settings.spec, settings.environ, settings.root)
    compiler = make_compiler(settings, providers, make_toolbox(LiveSettings(settings), None))
    folder = Folder(settings.root, settings.spec.limits.file_bytes)
    folder.scan_until_settled()
    with redirect_stdout(sys.stderr):  # tool files may print
        return compiler.survey(folder.definitions(), folder.content)
