"""The headers that a service is sent, and the secrets in them."""

import base64
import re
from dataclasses import dataclass, field

from treadle.spec.backend import ServiceAuthSpec
from treadle.spec.backend_reader import Backend
from treadle.spec.problems import Report, rejected
from treadle.spec.variables import Variables

SECRET_NAME = re.compile(r"auth|key|token|secret|cookie|pass|sig|code", re.IGNORECASE)
_KEYS = ("apikey", "api_key")


@dataclass(frozen=True)
class Credentials:
    headers: dict[str, str] = field(repr=False)
    secrets: set[str] = field(repr=False)
    problem: str = ""  # why no call can be made


def credentials_of(backend: Backend, variables: Variables, report: Report) -> Credentials:
    """Raises SpecError."""
    config = backend.config
    headers = {name.lower(): value.strip() for name, value in config.headers.items()}
    secrets = {value for name, value in headers.items() if SECRET_NAME.search(name)}
    secrets |= {value.rpartition(" ")[2] for value in secrets}
    auth = config.auth or ServiceAuthSpec()
    implied = "apikey" if config.api_key_env and not config.auth_token_env else "bearer"
    kind = config.auth_type or (auth.type if "type" in auth.model_fields_set else implied)
    keys = ("api_key_env", "auth_token_env") if kind in _KEYS else ("auth_token_env", "api_key_env")
    named = [key for key in keys if getattr(config, key)]
    for key in named if auth.token or kind == "none" else named[1:]:
        report.warn(backend.place(key), f'"{key}" has no effect beside the other auth keys.')
    if kind == "none" or not (config.auth or config.auth_type or named):
        return Credentials(headers, secrets)

    token = auth.token.strip()
    if kind == "basic" and auth.username:
        token = f"{auth.username}:{auth.password}"
    elif not token and named:
        variable = getattr(config, named[0])
        if not variables.is_readable(variable):
            raise rejected(backend.place(named[0]), "this agent may not read that variable.")
        if not (token := variables.environ.get(variable, "").strip()):
            # People also paste the token itself here.
            shown = variable if re.fullmatch(r"[A-Z][A-Z0-9_]*", variable) else "that it names"
            problem = f'"{named[0]}": the variable {shown} is not set. Set it, and restart.'
            report.warn(backend.place(named[0]), problem)
            return Credentials(headers, secrets, problem)
    elif not token:
        wanted = '"username" and "password"' if kind == "basic" else 'a "token"'
        place = backend.place("auth" if config.auth else "auth_type")
        raise rejected(place, f'{kind} authentication needs {wanted} under "auth".')

    secrets |= {token, auth.password}
    if kind == "basic":
        token = base64.b64encode(token.encode(errors="replace")).decode()
    scheme = "" if kind in _KEYS else "Basic " if kind == "basic" else "Bearer "
    name = auth.header_name or ("X-API-Key" if kind in _KEYS else "Authorization")
    return Credentials(headers | {name.lower(): scheme + token}, secrets | {token})
