"""What every vendor does alike: check a request, count it, and answer from the script."""

import base64
import json
import re
import secrets
from collections import deque
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate

from aiohttp import web

from vendors.rules import Refusal, demand
from vendors.script import Call, Fail, Say, Seen, Usage, tokens

_LOOK_BACK = 20  # blocks before a cache marker


class Vendor:
    """A wire format adds `admit`, `read`, `whole`, `frames`, `late_error` and `error`."""

    base = ""  # what a client's base URL ends in
    stream_type = "text/event-stream"
    caching = "automatic"  # or "marked", or "" if it reports none
    echoes = True  # wants its reasoning back
    flags_errors = False  # of tool results
    takes_images = True
    has_schemas = True
    has_quota = True
    reasons_with_tools = True

    def __init__(self, provider, model, **settings):
        self.provider, self.model, self.settings = provider, model, settings
        self.key = f"sk-{secrets.token_hex(16)}"
        self.issued = {}  # by signature, what it vouches for
        self.reset()
        app = web.Application(client_max_size=2**25)
        app.router.add_route("*", "/{path:.*}", self._handle)
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)

    def reset(self):
        self.requests, self.refusals, self.overflows = [], [], 0
        self.window = 1_000_000
        self.otherwise = None
        self._script, self._cached = deque(), set()

    def will(self, *steps):
        """Each answers one request. After them, `otherwise` is called with the request."""
        self._script.extend(steps)

    @property
    def last(self):
        return self.requests[-1]

    @property
    def entry(self):
        """For Treadle's pool."""
        place = {"provider": self.provider, "model": self.model, "base_url": self.url + self.base}
        return place | self.credentials | self.settings

    @property
    def credentials(self):
        return {"api_key": self.key}

    async def __aenter__(self):
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"
        return self

    async def __aexit__(self, *raised):
        await self._runner.cleanup()

    def sign(self, what):
        signature = base64.b64encode(secrets.token_bytes(24)).decode()
        self.issued[signature] = what
        return signature

    def vouched(self, signature):
        demand(signature in self.issued, "invalid signature")
        return self.issued[signature]

    def demand_bearer(self, http):
        demand(http.headers.get("authorization") == f"Bearer {self.key}", "wrong key", 401)

    def fits(self, seen):
        return tokens(seen.blocks) <= self.window

    def refusal(self, refusal):
        trouble = {401: "auth", 404: "no_model"}.get(refusal.status, "bad_request")
        return self.error(Fail(trouble), str(refusal))

    async def _handle(self, http):
        if (http.method, http.path) == ("GET", "/props") and self.provider == "llamacpp":
            return web.json_response({"chat_template_caps": {"supports_tool_calls": True}})
        raw = await http.read()
        try:
            seen = self._checked(http, raw)
        except Refusal as refusal:
            self.refusals.append(str(refusal))
            return self.refusal(refusal)
        if not self.fits(seen):
            self.overflows += 1
            return self.error(Fail("overflow"), "")
        self.requests.append(seen)
        step = self._script.popleft() if self._script else self.otherwise and self.otherwise(seen)
        if step is None:
            self.refusals.append("the script has no more replies")
            step = Fail("bad_request")
        if isinstance(step, Fail):  # real errors can repeat the key
            response = self.error(step, f"Scripted trouble for {self.key}.")
            if step.wait and self.provider != "gemini":
                response.headers["retry-after"] = str(step.wait)
            return response
        say = Say(step) if isinstance(step, str) else step
        say = Say(calls=(say,)) if isinstance(say, Call) else say
        calls = [replace(each, id=self.call_id(each, n)) for n, each in enumerate(say.calls)]
        seen.reply = say = replace(say, calls=tuple(calls))
        seen.usage = self._count(seen, say)
        if seen.is_streamed:
            return await self._stream(http, seen, say)
        return web.json_response(self.whole(seen, say))

    def _checked(self, http, raw):
        demand(http.method == "POST", f"no {http.method} {http.path}", 404)
        demand(http.content_type == "application/json", "the body must be JSON")
        try:
            seen = Seen(json.loads(raw))
            self.admit(http, raw)
            self.read(seen, http)
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise Refusal(f"malformed request: {error!r}") from error
        return seen

    def _count(self, seen, say):
        prefixes = [0, *accumulate(seen.blocks, lambda a, b: hash((a, b)), initial=0)][1:]
        ends = {"automatic": range(len(prefixes)), "marked": seen.markers, "": ()}[self.caching]
        tried = {n for end in ends for n in range(max(end - _LOOK_BACK, 0), end + 1)}
        hit = max((n for n in tried if prefixes[n] in self._cached), default=0)
        self._cached.update(prefixes[end] for end in ends)
        written = tokens(seen.blocks[hit : max(ends, default=0)]) if self.caching == "marked" else 0
        thinking = len(say.thought) // 4
        output = thinking + tokens([say.text, *map(repr, say.calls)])
        return Usage(tokens(seen.blocks), output, tokens(seen.blocks[:hit]), written, thinking)

    async def _stream(self, http, seen, say):
        frames = list(self.frames(seen, say))
        if say.cut:
            frames = frames[: len(frames) // 2] + [self.late_error()] * (say.cut == "error")
        response = web.StreamResponse(headers={"content-type": self.stream_type})
        with suppress(ConnectionResetError):
            await response.prepare(http)
            for frame in frames:
                await response.write(frame)
            if say.cut == "dropped":
                http.transport.close()
        return response


def pieces(text):
    return re.findall(r"\S+\s*|\s+", text)


def fragments(arguments):
    text = json.dumps(arguments, ensure_ascii=False) if arguments else ""
    return [text[start : start + 7] for start in range(0, len(text), 7)] or [""]


def sse(data, event="", end="\n"):
    name = f"event: {event}{end}" if event else ""
    return f"{name}data: {json.dumps(data, ensure_ascii=False)}{end}{end}".encode()


def letters(count):
    return secrets.token_hex(count)[:count]
