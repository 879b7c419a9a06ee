"""Signing requests with AWS credentials. Finding them can block, so it is done in a thread."""

import asyncio
import threading
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from treadle.core.errors import Fault, ProviderError
from treadle.core.tasks import in_daemon_thread

_FIND_SECONDS = 60
_FIX = "Set AWS_BEARER_TOKEN_BEDROCK, AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"


@dataclass(frozen=True)
class AwsLogin:
    """With neither keys nor a profile, botocore looks in its usual places."""

    region: str
    profile: str = ""
    key_id: str = field(default="", repr=False)
    secret: str = field(default="", repr=False)
    token: str = field(default="", repr=False)


class AwsSigner:
    def __init__(self, login: AwsLogin) -> None:
        self._login = login
        self._finding = threading.Lock()
        self._credentials: Any = None
        self._used: deque[Any] = deque(maxlen=2)  # a call may outlast a renewal

    @property
    def secrets(self) -> list[str]:
        return [
            part or ""
            for each in list(self._used)
            for part in (each.access_key, each.secret_key, each.token)
        ]

    async def sign(self, method: str, url: str, body: bytes) -> Mapping[str, str]:
        try:
            async with asyncio.timeout(_FIND_SECONDS):
                return await in_daemon_thread(lambda: self._sign(method, url, body))
        except TimeoutError:
            raise ProviderError(Fault.PASSING, "Getting AWS credentials timed out") from None

    def _sign(self, method: str, url: str, body: bytes) -> dict[str, str]:
        from botocore.auth import SigV4Auth
        from botocore.awsrequest import AWSRequest

        request = AWSRequest(method, url, data=body)
        SigV4Auth(self._current(), "bedrock", self._login.region).add_auth(request)
        return {name.lower(): value for name, value in request.headers.items()}

    def _current(self) -> Any:
        from botocore.exceptions import ConnectionError as Unreachable

        with self._finding:
            try:
                self._credentials = self._credentials or self._find()
                current = self._credentials and self._credentials.get_frozen_credentials()
            except Exception as error:  # its text may quote what a credential process printed
                fault = Fault.PASSING if isinstance(error, Unreachable) else Fault.SETUP
                problem = f"Getting AWS credentials failed with {type(error).__name__}. {_FIX}"
                raise ProviderError(fault, problem) from None
            if not current:
                raise ProviderError(Fault.SETUP, f"There are no AWS credentials. {_FIX}")
            if current not in self._used:
                self._used.append(current)
            return current

    def _find(self) -> Any:
        from botocore.credentials import Credentials

        login = self._login
        if login.key_id:
            return Credentials(login.key_id, login.secret, login.token or None)
        from botocore.session import Session

        session = Session(profile=login.profile or None)
        session.set_config_variable("region", login.region)
        return session.get_credentials()
