"""What the client commands' arguments have in common."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from treadle.core.text import well_formed

C = TypeVar("C", bound=Callable[..., Any])
SERVER, USER, AS_JSON = "treadle.server", "treadle.user", "treadle.as_json"
TOKEN, TLS = "treadle.token", "treadle.tls"
INT32_MAX = 2**31 - 1
TEXT = click.types.FuncParamType(well_formed)  # arguments may be any bytes, and protobuf is UTF-8
TEXT.name = "text"


def _not_empty(value: str) -> str:
    if not value:  # a shell variable that is not set must never mean "everyone"
        raise ValueError("it is empty.")
    return well_formed(value)


NAME = click.types.FuncParamType(_not_empty)
NAME.name = "name"


def _remembered(key: str) -> dict[str, Any]:
    """For an option that may stand before or after a subcommand. All levels share `meta`."""

    def remember(context: click.Context, option: click.Parameter, value: object) -> None:
        if value:
            context.meta[key] = value

    return {"expose_value": False, "callback": remember}


class _TlsOption(click.Option):
    """Taken by every client command, and listed only by `treadle --help`."""

    def get_help_record(self, ctx: click.Context) -> tuple[str, str] | None:
        return None if ctx.parent else super().get_help_record(ctx)


def _tls_option(flag: str, metavar: str | None, text: str) -> Callable[[C], C]:
    """It is kept under the name of the variable that it overrides."""
    variable = f"TREADLE{flag[1:].replace('-', '_').upper()}"

    def remember(context: click.Context, option: click.Parameter, value: object) -> None:
        if value:
            context.meta.setdefault(TLS, {}).update({"TREADLE_TLS": "1", variable: str(value)})

    return click.option(
        flag,
        cls=_TlsOption,
        is_flag=not metavar,
        metavar=metavar,
        help=f"{text}  [default: {variable}]",
        expose_value=False,
        callback=remember,
    )


_TLS_OPTIONS = (
    ("--tls", None, "Call the server over TLS. The next four imply it."),
    ("--tls-ca-file", "FILE", "Trust this authority or self-signed certificate."),
    ("--tls-server-name", "NAME", "The name to expect in the server's certificate."),
    ("--tls-cert-file", "FILE", "Your certificate, for mutual TLS."),
    ("--tls-key-file", "FILE", "Its private key."),
)
_address_option = click.option(
    "--server",
    type=TEXT,
    metavar="HOST:PORT",
    help="The server to call.  [default: TREADLE_SERVER, or 127.0.0.1:60051]",
    **_remembered(SERVER),
)
_user_option = click.option(
    "--as",
    metavar="USER",
    help="The user to act as, for an operator.  [default: TREADLE_USER, or the token's]",
    **_remembered(USER),
)
_token_option = click.option(
    "--token",
    metavar="TOKEN",
    help="An API key or a JWT. The variable keeps it out of `ps`.  [default: TREADLE_TOKEN]",
    **_remembered(TOKEN),
)
json_option = click.option("--json", is_flag=True, help="Print JSON.", **_remembered(AS_JSON))
output_option = click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, readable=False, allow_dash=True, path_type=Path),
    default="-",
    help="Write to this file, which only you may read. It is not encrypted.",
)
limit_option = click.option(
    "--limit",
    type=click.IntRange(0, INT32_MAX),
    default=50,
    metavar="N",
    help="At most this many; 0 lists all.  [default: 50]",
)


def hits_option(most: int) -> Callable[[C], C]:
    """The --limit of a search, which has one page."""
    return click.option(
        "--limit",
        type=click.IntRange(1, most),
        default=20,
        metavar="N",
        help="At most this many.  [default: 20]",
    )


def wants_json() -> bool:
    return AS_JSON in click.get_current_context().meta


def server_option(command: C) -> C:
    for option in reversed(_TLS_OPTIONS):
        command = _tls_option(*option)(command)
    return _address_option(_user_option(_token_option(command)))


def _as_variables(
    context: click.Context, option: click.Parameter, pairs: tuple[str, ...]
) -> dict[str, str]:
    if not all(pair.find("=") > 0 for pair in pairs):
        raise click.BadParameter("write each as NAME=VALUE.")
    return dict(pair.split("=", 1) for pair in pairs)


var_option = click.option(
    "--var",
    "variables",
    type=TEXT,
    multiple=True,
    callback=_as_variables,
    metavar="NAME=VALUE",
    help="Fills {{NAME}} in this run.",
)
