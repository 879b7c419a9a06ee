"""How every client command finds the server, calls it and reports a failure."""

import asyncio
import functools
import os
import re
import shlex
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

import click
import grpc

from treadle.cli.options import SERVER, TLS, TOKEN, USER, json_option, server_option, wants_json
from treadle.cli.output import CommandError
from treadle.connection import DEFAULT_SERVER, CallError, Connection, Tls
from treadle.core.text import well_formed

if TYPE_CHECKING:
    from treadle.client import Client

T = TypeVar("T")
C = TypeVar("C", bound=Connection)
_NO_SERVER = "Start one with `treadle serve`, or name another with --server or TREADLE_SERVER."
_CLIENT_COMMAND = re.compile(r"`treadle (db prune|(turns|approvals|agents|mcp)( [a-z]+)?)(?=[ `])")


def aimed_at(address: str, advice: str) -> str:
    """Makes the `quoted commands` reach this server when they are copied."""
    if address == _usual_address():
        return advice
    return _CLIENT_COMMAND.sub(lambda found: f"{found[0]} --server {shlex.quote(address)}", advice)


def _usual_address() -> str:
    return os.environ.get("TREADLE_SERVER") or DEFAULT_SERVER


class CallFailed(CommandError):
    def __init__(self, error: CallError) -> None:
        super().__init__(f"{error} {_NO_SERVER}" if error.cause == "no_server" else error.message)
        self.error = error


@dataclass(frozen=True)
class Remote:
    address: str
    as_json: bool
    user: str
    token: str = field(repr=False)
    tls: Tls | bool = False

    def run(self, work: Callable[[Connection], Awaitable[T]], seconds: float | None = None) -> T:
        """Raises CallFailed. Ctrl-C cancels the calls under way, then raises KeyboardInterrupt."""
        return asyncio.run(self._run(Connection, work, seconds))

    def run_client(self, work: "Callable[[Client], Awaitable[T]]") -> T:
        """The same, for work on turns and approvals, whose types take a while to import."""
        from treadle.client import Client

        return asyncio.run(self._run(Client, work, None))

    async def _run(
        self, kind: type[C], work: Callable[[C], Awaitable[T]], seconds: float | None
    ) -> T:
        try:
            client = kind(self.address, user=self.user, token=self.token, tls=self.tls)
        except ValueError as error:
            raise click.UsageError(str(error)) from None
        async with client, asyncio.timeout(seconds):
            try:
                await client.connect()
                if self.user and self.token:
                    await self._require_user(client)
                return await work(client)
            except grpc.aio.AioRpcError as error:
                raise CallFailed(client.explain(error)) from None
            except CallError as error:
                raise CallFailed(error) from None

    async def _require_user(self, client: Connection) -> None:
        """Or the command would act on the token's own user without a word."""
        from treadle._proto.treadle.v1.access_pb2 import GetCallerRequest

        caller = await client.access.GetCaller(GetCallerRequest())
        if self.user not in (caller.user, caller.acting_as):
            raise CommandError(
                f"The token is that of {caller.user}, and only an operator can act as another "
                "user. Leave out --as and TREADLE_USER."
            )


def chosen_remote() -> Remote:
    given = click.get_current_context().meta
    address = given.get(SERVER) or _usual_address()
    user = given.get(USER) or os.environ.get("TREADLE_USER", "")
    token = given.get(TOKEN) or os.environ.get("TREADLE_TOKEN", "")
    try:
        tls = Tls.from_variables({**os.environ, **given.get(TLS, {})})
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    return Remote(well_formed(address), wants_json(), user, token, tls)


def with_remote(command: Callable[..., None]) -> Callable[..., None]:
    """Adds --server, --as, --token, --tls* and --json, passed as a Remote, the first argument."""

    @functools.wraps(command)
    def invoke(**arguments: Any) -> None:
        command(chosen_remote(), **arguments)

    return server_option(json_option(invoke))


def _coroutine_command(
    run: Callable[[Remote, Callable[[Any], Awaitable[None]]], None],
    command: Callable[..., Awaitable[None]],
) -> Callable[..., None]:
    @functools.wraps(command)
    def invoke(remote: Remote, **arguments: Any) -> None:
        run(remote, lambda client: command(client, remote.as_json, **arguments))

    return with_remote(invoke)


# For a command that is one coroutine: `async def name(client, as_json, ...)`.
with_connection = functools.partial(_coroutine_command, Remote.run)
with_client = functools.partial(_coroutine_command, Remote.run_client)
