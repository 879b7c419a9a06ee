"""The RPCs that list, switch and compare models."""

import asyncio
import secrets
from collections.abc import AsyncGenerator, Iterator

from treadle._proto.loom.v1 import agent_pb2
from treadle._proto.loom.v1 import model_pb2 as pb
from treadle.api.access.agents import agent_for
from treadle.api.rpcs.calls import Call, fitted, page_of
from treadle.core.entries import ModelRole
from treadle.core.errors import Code, TreadleError
from treadle.core.model import Usage
from treadle.core.records import SessionKey
from treadle.core.tasks import cancel_and_wait, in_daemon_thread
from treadle.providers.accounts import VENDORS
from treadle.providers.model import Model
from treadle.runtime.engine import Engine
from treadle.runtime.managing.comparing import Comparing, Mode, Result, Text
from treadle.runtime.managing.switching import Switching
from treadle.spec.llm import ModelSpec

_ROLES: dict[int, ModelRole] = {
    pb.LLM_ROLE_UNSPECIFIED: "agent",
    pb.LLM_ROLE_AGENT: "agent",
    pb.LLM_ROLE_JUDGE: "judge",
    pb.LLM_ROLE_ORCHESTRATOR: "orchestrator",
    pb.LLM_ROLE_CLASSIFIER: "classifier",
    pb.LLM_ROLE_COMPRESSOR: "compressor",
}
_MODES: dict[int, Mode] = {
    pb.AB_TEST_MODE_UNSPECIFIED: "side_by_side",
    pb.AB_TEST_MODE_SIDE_BY_SIDE: "side_by_side",
    pb.AB_TEST_MODE_SEQUENTIAL_SCORED: "scored",
    pb.AB_TEST_MODE_SHADOW: "shadow",
}
_SAMPLE = 1_000  # tokens: below every price tier


class ModelRpcs:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._providers = engine, engine.providers
        self._switching = Switching(engine.sessions, engine.registry)
        self._comparing = Comparing(engine.sessions, engine.registry, engine.models)
        self._catalogue: list[pb.ModelInfo] = []

    async def SwitchModel(
        self, request: pb.SwitchModelRequest, call: Call
    ) -> pb.SwitchModelResponse:
        name = (request.provider_name or request.provider).strip().lower()
        if not request.session_id:
            raise TreadleError(
                Code.INVALID_ARGUMENT, "A switch is for one session. Set session_id."
            )
        if not name or request.role not in _ROLES:
            raise TreadleError(
                Code.INVALID_ARGUMENT, "Set provider or provider_name, and a known role."
            )
        if request.provider_name and name not in self._providers.pool:
            pool = ", ".join(self._providers.pool)
            code = Code.INVALID_ARGUMENT if pool else Code.FAILED_PRECONDITION
            message = f'The pool has no entry "{name[:100]}". It has: {pool or "none"}.'
            raise TreadleError(code, message)
        model, role = "" if request.provider_name else request.model.strip(), _ROLES[request.role]
        agent = await agent_for(self._engine, call, request.agent_id, request.session_id)
        before, after = await self._switching.switch(
            call.session(request.session_id), agent, role, (name, model)
        )
        return pb.SwitchModelResponse(
            success=True,
            previous_model=_info(before),
            new_model=_info(after),
            message=f"From its next turn, the session's {role} model is {after.label}.",
        )

    async def ListAvailableModels(
        self, request: pb.ListAvailableModelsRequest, call: Call
    ) -> pb.ListAvailableModelsResponse:
        def read() -> list[pb.ModelInfo]:
            models: dict[str, Model] = {}
            for model in map(self._providers.select, self._providers.catalogued()):
                if model.settings.model:
                    models.setdefault(model.label, model)
            return [_info(model) for _, model in sorted(models.items())]

        self._catalogue = self._catalogue or await in_daemon_thread(read)
        wanted = [
            model
            for model in self._catalogue
            if request.provider_filter.lower() in ("", model.provider)
            and set(request.capability_filter) <= set(model.capabilities)
        ]
        return pb.ListAvailableModelsResponse(models=page_of(wanted), total_count=len(wanted))

    async def ListProviders(
        self, request: pb.ListProvidersRequest, call: Call
    ) -> pb.ListProvidersResponse:
        engine, providers, names = self._engine, self._providers, sorted(self._providers.pool)
        key = call.session(request.session_id) if request.session_id else None
        record = await engine.sessions.get(key) if key else None
        if reference := request.agent_id or (record.agent_id if record else ""):
            reference = await agent_for(engine, call, reference)
            agent_id, built = await engine.registry.ready(reference, key)
            active = (
                await built.agent.current(record.models.get(agent_id) if record else None)
            ).model
            names = [name for name in names if built.agent.cast.allows(name)]
        else:
            active = await in_daemon_thread(lambda: providers.select(ModelSpec()))

        def entries() -> Iterator[pb.ProviderEntry]:
            for name in names:
                settings = providers.select(ModelSpec(provider=name)).settings
                config = agent_pb2.LLMConfig(provider=settings.provider, model=settings.model)
                yield pb.ProviderEntry(name=name, config=config)

        listed = await in_daemon_thread(lambda: list(entries()))
        return pb.ListProvidersResponse(providers=listed, active_provider=active.entry)

    async def ABTest(
        self, request: pb.ABTestRequest, call: Call
    ) -> AsyncGenerator[pb.ABTestEvent, None]:
        if not request.prompt.strip() or request.mode not in _MODES:
            raise TreadleError(Code.INVALID_ARGUMENT, "Set prompt, and a known mode.")
        mode, test_id = _MODES[request.mode], f"ab_{secrets.token_hex(6)}"
        if request.judge_id and mode != "scored":
            call.warn("judge_id has no effect, as only AB_TEST_MODE_SEQUENTIAL_SCORED is judged")
        key = call.session(request.session_id) if request.session_id else SessionKey(call.owner, "")
        told: asyncio.Queue[Text | Result | None] = asyncio.Queue()  # bounded by the replies
        agent = await agent_for(self._engine, call, "", request.session_id)
        judge = request.judge_id and await agent_for(self._engine, call, request.judge_id)
        asked = agent, request.prompt, request.provider_names, mode, judge
        task = asyncio.create_task(self._comparing.compare(key, *asked, told.put_nowait))
        task.add_done_callback(lambda _: told.put_nowait(None))
        scores: dict[str, float] = {}
        try:
            while event := await told.get():
                reply = pb.ABTestEvent(provider_name=event.name, ab_test_id=test_id)
                if isinstance(event, Text):
                    reply.content_chunk = fitted(event.text)
                else:
                    reply.finished, reply.latency_ms = True, event.duration_ms
                    reply.cost_usd, reply.score = event.cost or 0, event.score or 0
                    reply.content_chunk = event.error and f"error: {event.error}"
                    scores |= {} if event.score is None else {event.name: event.score}
                    if event.cost is None:
                        call.note_unpriced([event.name])
                yield reply
            task.result()
        finally:
            await cancel_and_wait([task])
        if scores:
            winner = max(scores, key=lambda name: scores[name])
            yield pb.ABTestEvent(winner=winner, score=scores[winner], ab_test_id=test_id)


def _info(model: Model) -> pb.ModelInfo:
    name, price, vendor = model.settings.model, model.price, VENDORS.get(model.settings.provider)
    capabilities = ["text"] if model.is_human else ["text", "streaming", "tool-use"]
    capabilities += ["vision"] * bool(vendor and vendor.sees_images) + ["priced"] * bool(price)
    is_available = not (model.problem or (model.borrows_credentials and not model.entry))
    return pb.ModelInfo(
        id=name,
        name=name,
        provider=model.settings.provider,
        capabilities=capabilities,
        context_window=model.window,
        cost_per_1m_input_usd=_per_million(model, Usage(input=_SAMPLE)),
        cost_per_1m_output_usd=_per_million(model, Usage(output=_SAMPLE)),
        available=is_available,
        show_in_dropdown=is_available,
    )


def _per_million(model: Model, sample: Usage) -> float:
    return round((model.cost(sample) or 0) * 1_000_000 / _SAMPLE, 6)
