"""Every key works or says so: unless it is marked NoEffect, code that acts on it has to read it."""

import ast
import importlib
import json
import pkgutil
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest

import treadle.spec
from treadle.context.budget import Batches
from treadle.core.errors import ProviderError
from treadle.core.schedules import Terms
from treadle.core.tool import Contract
from treadle.providers.accounts import VENDORS, Accounts
from treadle.runtime.building.cast import ROLES
from treadle.spec import agent, backend, budget, delegation, llm, network, policy, tls, tools
from treadle.spec.accounts import AccountSpec
from treadle.spec.conform import keys_of
from treadle.spec.fields import Spec
from treadle.spec.schedule import ScheduleSpec

SOURCE = Path(treadle.__file__).parent
# They show, compare or check what a key says, which is no effect.
ONLOOKERS = tuple(
    f"treadle.{name}"
    for name in """cli. doctor. validation. runtime.releasing.widening runtime.building.case_references.
    runtime.building.tool_references. teams.authoring. teams.mermaid. api.rpcs.agent_config. api.rpcs.tls.
    spec.backend_reader._checked spec.workflow._check_stages""".split()
)
# Their keys are copied, under the same names, into a class that is read in their place.
COPIED_TO = {
    backend.BackendFileSpec: backend.BackendConfig,
    backend.DatabaseSpec: backend.BackendConfig,
    backend.RestSpec: backend.BackendConfig,
    backend.GraphqlSpec: backend.BackendConfig,
    agent.BatchSizesSpec: Batches,
    delegation.TemplateLimitsSpec: agent.ConfigSpec,
    tools.ContractSpec: Contract,
    ScheduleSpec: Terms,
}
# Read with getattr, by a name that stands as a text in this part of the source.
BY_NAME = [
    (agent.ConfigSpec, "max_turns timeout_seconds", "runtime"),
    (backend.BackendConfig, "base_url endpoint api_key_env", "tools/backends/web"),
    (backend.BackendFileSpec, "rest graphql", "spec/backend_reader.py"),
    (budget.BudgetSpec, "agent_per_day user_per_day", "runtime/models/budgets.py"),
    (llm.PriceSpec, "input output cache_read cache_write", "providers/catalogue.py"),
    (network.SearchEndpointsSpec, "tavily brave serpapi duckduckgo", "tools/network/vendors.py"),
    (network.WebSearchSpec, "tavily_api_key brave_api_key serpapi_key", "tools/network/vendors.py"),
]
ROLE_KEYS = {(agent.AgentSpec, f"{role}_llm") for role in ROLES}
REFUSED = {(policy.HookSpec, "pattern"), (tls.TlsSpec, "letsencrypt")}


def blocks():
    """The specs that a file can hold, without those that only lend keys to others."""
    for module in pkgutil.iter_modules(treadle.spec.__path__, "treadle.spec."):
        importlib.import_module(module.name)
    found, waiting = set(), [Spec]
    while waiting:
        waiting += (more := waiting.pop().__subclasses__())
        found.update(each for each in more if each.__module__.startswith("treadle."))
    lenders = {backend.SharedKeys, llm.ModelSpec}
    return {each for each in found - lenders if not each.__name__.startswith("_")}


def name_of(model):
    return f"{model.__module__}.{model.__name__}"


def texts_in(place):
    files = [SOURCE / place] if place.endswith(".py") else (SOURCE / place).rglob("*.py")
    acting = (file for file in files if not file.name.startswith("widening"))
    nodes = (node for file in acting for node in ast.walk(ast.parse(file.read_text())))
    return {node.value for node in nodes if isinstance(node, ast.Constant)}


@pytest.fixture(scope="module")
def is_read():
    printed = subprocess.check_output([sys.executable, Path(__file__).with_name("key_reads.py")])
    readers, specs = defaultdict(set), {name_of(model): model for model in blocks()}
    for owner, attribute, reader in json.loads(printed):
        readers[owner, attribute].add(reader)
    excused = ROLE_KEYS | REFUSED | {(AccountSpec, key) for key in AccountSpec.model_fields}
    for model, keys, place in BY_NAME:
        excused |= {(model, key) for key in texts_in(place).intersection(keys.split())}

    def acts(reader):
        """A spec's own method acts only if it is used in turn, which no validator is."""
        owner, _, method = reader.rpartition(".")
        if owner in specs:
            return method != "idle_keys" and is_read(specs[owner], method)
        return not reader.startswith(ONLOOKERS)

    def is_read(model, key):
        classes = (*model.__mro__, *COPIED_TO.get(model, object).__mro__)
        return any(
            (each, key) in excused or any(map(acts, readers[name_of(each), key]))
            for each in classes
        )

    return is_read


def idle_keys(models, is_read):
    return sorted(
        f"{name_of(model)}.{name}"
        for model in models
        for name, field in model.model_fields.items()
        if not (keys_of(model)[field.alias or name].no_effect or is_read(model, name))
    )


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_no_key_is_idle(is_read):
    assert idle_keys(blocks(), is_read) == []


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_an_idle_key_is_found_though_other_blocks_use_its_name(is_read):
    class Planted(budget.AllowanceSpec):
        timeout_seconds: int = 0

    assert idle_keys([Planted], is_read) == [f"{name_of(Planted)}.timeout_seconds"]


@pytest.mark.parametrize("key", AccountSpec.model_fields)
def test_each_key_of_an_account_changes_some_vendors_account(key):
    def accounts(**keys):
        for vendor in VENDORS.values():
            found = Accounts(AccountSpec(**keys), vendor.name, {})
            try:
                yield found.default_model(vendor, None), found.account(vendor, None)
            except ProviderError as error:
                yield found.default_model(vendor, None), error.message

    value = {"x-a": "b"} if key.endswith("headers") else "2024-01-01"
    value = "http://127.0.0.1:2" if key.endswith(("_url", "_endpoint")) else value
    needed = {"bedrock_access_key_id": "a", "bedrock_secret_access_key": "b"}
    address = {"base_url": "http://127.0.0.1:1"}  # never called
    settings = [{}, needed, address, address | {"api_key": "k"}]
    changed = {key: "responses" if key == "api" else value}
    assert any([*accounts(**each)] != [*accounts(**each | changed)] for each in settings)
