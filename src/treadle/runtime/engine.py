"""The running parts of a server, as every transport sees them."""

from typing import TYPE_CHECKING

from msgspec import Struct

from treadle.core.tally import Tally
from treadle.knowledge.knowledge import Knowledge
from treadle.providers.selection import Providers
from treadle.registry.live_settings import LiveSettings
from treadle.registry.registry import Registry
from treadle.runtime.building.deployment import Deployment
from treadle.runtime.managing.inspection import Inspection
from treadle.runtime.managing.retention import Retention
from treadle.runtime.managing.sessions import Sessions
from treadle.runtime.models.model_calls import ModelCalls
from treadle.runtime.releasing.releases import Releases
from treadle.runtime.releasing.trials import Trials
from treadle.runtime.runtime import Runtime
from treadle.runtime.scenes import Visits
from treadle.runtime.tooling.approvals import Approvals
from treadle.spec.server import ServerSpec
from treadle.store.artifacts import ArtifactStore
from treadle.store.database import Database
from treadle.tools.toolbox import Toolbox

if TYPE_CHECKING:
    from treadle.store.valkey.valkey import Valkey


class Engine(Struct, frozen=True):
    settings: LiveSettings
    database: Database
    registry: Registry[Deployment]
    sessions: Sessions
    runtime: Runtime
    approvals: Approvals
    inspection: Inspection
    providers: Providers
    models: ModelCalls
    toolbox: Toolbox
    artifacts: ArtifactStore
    retention: Retention
    knowledge: Knowledge
    visits: Visits
    trials: Trials
    releases: Releases
    tally: Tally
    started_at: float
    valkey: "Valkey | None"

    @property
    def spec(self) -> ServerSpec:
        return self.settings.current.spec
