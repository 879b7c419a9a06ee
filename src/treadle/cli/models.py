"""treadle models."""

from dataclasses import dataclass
from urllib.parse import unquote

import click

from treadle._proto.loom.v1 import model_pb2 as pb
from treadle.cli.completion import agent_names
from treadle.cli.groups import ListingGroup
from treadle.cli.json_output import say_json
from treadle.cli.options import NAME, TEXT, json_option, server_option
from treadle.cli.output import CommandError, note, say, say_table
from treadle.cli.remote import with_connection
from treadle.connection import Connection

_ROLES = ("agent", "judge", "orchestrator", "classifier", "compressor")
_session_option = click.option(
    "--session", type=TEXT, default="", metavar="ID", help="For this session."
)


@click.group(cls=ListingGroup)
@server_option
@json_option
def models() -> None:
    """List, switch and compare models."""


@models.command("list")
@click.option("--provider", type=TEXT, default="", help="Only this provider's.")
@click.option(
    "--all", "everything", is_flag=True, help="Also those that the server has no key for."
)
@with_connection
async def list_models(client: Connection, as_json: bool, provider: str, everything: bool) -> None:
    """List models, with their windows and their prices for a million tokens."""
    request = pb.ListAvailableModelsRequest(provider_filter=provider)
    listed = (await client.loom.ListAvailableModels(request)).models
    shown = [model for model in listed if model.available or everything]
    if as_json:
        say_json(shown)
    elif shown:
        say_table(("MODEL", "WINDOW", "INPUT", "OUTPUT", "USABLE"), map(_row, shown))
    else:
        note("The server can call no such model." + " --all lists the others." * bool(listed))


@models.command()
@_session_option
@with_connection
async def pool(client: Connection, as_json: bool, session: str) -> None:
    """List the server's named models."""
    reply = await client.loom.ListProviders(pb.ListProvidersRequest(session_id=session))
    if as_json:
        say_json(reply)
    elif reply.providers:
        rows = (
            (
                e.name,
                f"{e.config.provider}/{e.config.model}",
                "yes" * (e.name == reply.active_provider),
            )
            for e in reply.providers
        )
        say_table(("NAME", "MODEL", "ACTIVE"), rows)
    else:
        note("The pool is empty. `providers` in treadle.yaml fills it.")


@models.command()
@click.argument("session", type=NAME)
@click.argument("model", type=NAME)
@click.option("--role", type=click.Choice(_ROLES), default="agent", help="[default: agent]")
@with_connection
async def switch(client: Connection, as_json: bool, session: str, model: str, role: str) -> None:
    """Give SESSION another MODEL: a pool entry, a provider, or PROVIDER/MODEL."""
    provider, _, name = model.partition("/")
    request = pb.SwitchModelRequest(
        session_id=session,
        provider=provider,
        model=name,
        role=pb.LLMRole.Value(f"LLM_ROLE_{role.upper()}"),
    )
    reply = await client.loom.SwitchModel(request)
    say_json(reply) if as_json else say(reply.message)


@dataclass
class _Outcome:
    model: str
    text: str = ""
    error: str = ""
    latency_ms: int = 0
    cost_usd: float | None = None
    score: float | None = None


@models.command()
@click.argument("names", type=NAME, nargs=-1, metavar="[MODEL]...")
@click.option("-m", "--message", type=NAME, required=True, metavar="TEXT", help="The prompt.")
@_session_option
@click.option("--score", is_flag=True, help="Have the agent's judge model score each answer.")
@click.option(
    "--judge",
    type=TEXT,
    default="",
    metavar="AGENT",
    shell_complete=agent_names,
    help="Score by this agent's prompt.",
)
@with_connection
async def compare(
    client: Connection,
    as_json: bool,
    names: tuple[str, ...],
    message: str,
    session: str,
    score: bool,
    judge: str,
) -> None:
    """Put one prompt to several models, by default to the whole pool."""
    is_scored = score or bool(judge)
    mode = pb.AB_TEST_MODE_SEQUENTIAL_SCORED if is_scored else pb.AB_TEST_MODE_SIDE_BY_SIDE
    call = client.loom.ABTest(
        pb.ABTestRequest(
            session_id=session, prompt=message, provider_names=names, mode=mode, judge_id=judge
        )
    )
    outcomes, winner = {name: _Outcome(name) for name in names}, ""
    async for event in call:
        if event.winner:
            winner = event.winner
            continue
        outcome = outcomes.setdefault(event.provider_name, _Outcome(event.provider_name))
        if event.finished:
            outcome.error = event.content_chunk.removeprefix("error: ")
            outcome.latency_ms, outcome.cost_usd = event.latency_ms, event.cost_usd
            outcome.score = event.score if is_scored and not outcome.error else None
        else:
            outcome.text += event.content_chunk
    for name in (await call.trailing_metadata()).get_all("unpriced"):
        outcomes[unquote(name)].cost_usd = None
    if as_json:
        say_json({"answers": list(outcomes.values()), "winner": winner})
    else:
        _say_outcomes(list(outcomes.values()), winner)
    if all(outcome.error for outcome in outcomes.values()):
        raise CommandError("Every model failed.")


def _say_outcomes(outcomes: list[_Outcome], winner: str) -> None:
    for each in outcomes:
        facts = [f"{each.latency_ms / 1000:.1f} s"]
        facts.append("price unknown" if each.cost_usd is None else f"${each.cost_usd:.4f}")
        facts += [] if each.score is None else [f"score {each.score:.3g}"]
        say(f"{each.model} ({'failed' if each.error else ', '.join(facts)})", bold=True)
        say("\n".join(filter(None, (each.text.strip(), each.error))), end="\n\n")
    if winner:
        say(f"Winner: {winner}")


def _row(model: pb.ModelInfo) -> tuple[object, ...]:
    prices = (
        f"${price:g}" if "priced" in model.capabilities else "unknown"
        for price in (model.cost_per_1m_input_usd, model.cost_per_1m_output_usd)
    )
    usable = "yes" if model.available else "no"
    return f"{model.provider}/{model.id}", f"{model.context_window:,}", *prices, usable
