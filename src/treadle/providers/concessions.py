"""Leaving out of a request what a model is known, or has just been found, not to take."""

import re
from dataclasses import dataclass, replace

from msgspec import structs

from treadle.core.errors import Fault, ProviderError
from treadle.core.model import ModelRequest, ModelSettings
from treadle.providers.failures import NO_TOOLS
from treadle.providers.prompted_tools import system_with_schema, with_tools_in_prompt
from treadle.providers.wires.base import Wire

_UNSET = ModelSettings("", "")
_UNSUPPORTED = re.compile(
    r"unsupported|(not|n't) support|deprecated|unrecognized|extra inputs|unknown (name|param|field)"
)
_SETTINGS = {
    "temperature": re.compile(r"temperature"),
    "top_p": re.compile(r"top_?p\b"),
    "top_k": re.compile(r"top_?k\b"),
    "stop": re.compile(r"['\"`]stop['\"`]|stop_?sequences"),
    # A level that the model lacks is not among these: that is for the operator to correct.
    "reasoning_effort": re.compile(
        r"support thinking|(parameter|supplied): '?reasoning|reasoning_effort`? is not (supp|enab)"
    ),
}
_NO_SCHEMA = re.compile(
    r"response_?format|json_?schema|output_?config\.(text)?format|text\.format|structured output"
    r"|json mode|response.?mime.?type|outputconfig"
)
_NO_STREAM = re.compile(r"in streaming mode|verified to stream")


@dataclass(frozen=True)
class Concessions:
    """For one model. It is kept once the model has answered a request that was made with it."""

    wire: Wire
    settings: frozenset[str] = frozenset()
    tools_in_prompt: bool = False
    schemas_in_prompt: frozenset[str] = frozenset()  # as one may be refused, and another not
    unstreamed: bool = False

    def unsent(self, settings: ModelSettings) -> list[str]:
        """The names of the settings that are set and will be left out."""
        names = {*self.settings, *self.wire.refused(settings)}
        return sorted(name for name in names if getattr(settings, name) != getattr(_UNSET, name))

    def prompts_for_tools(self, settings: ModelSettings) -> bool:
        mode = settings.tool_calls
        return mode == "prompt" or (mode == "auto" and self.tools_in_prompt)

    def apply(self, request: ModelRequest, unsent: list[str]) -> ModelRequest:
        if unsent:
            request = _with_settings(request, **{name: getattr(_UNSET, name) for name in unsent})
        is_native = _name_of_schema(request.settings) not in self.schemas_in_prompt
        if self.prompts_for_tools(request.settings):
            is_native = is_native and not request.tools  # a schema would rule the calls out
            request = with_tools_in_prompt(request)
        if request.settings.output_schema:
            is_native = is_native and self.wire.takes_schema(request)
            if not (is_native and self.wire.shows_schema()):
                request = structs.replace(request, system=system_with_schema(request))
            if not is_native:
                request = _with_settings(request, output_schema=None)
        return structs.replace(request, watched=False) if self.unstreamed else request

    def after(self, error: ProviderError, sent: ModelRequest) -> "Concessions | None":
        """One more, if the refusal names something that the request can do without."""
        if error.fault is not Fault.BAD_REQUEST:
            return None
        said, settings = error.message.removeprefix(error.problem).lower(), sent.settings
        if sent.tools and settings.tool_calls == "auto" and NO_TOOLS.search(said):
            return replace(self, tools_in_prompt=True)
        if sent.watched and _NO_STREAM.search(said):
            return replace(self, unstreamed=True)
        if wire := self.wire.adapted(said):
            return replace(self, wire=wire)
        if settings.output_schema and _NO_SCHEMA.search(said):
            return replace(
                self, schemas_in_prompt=self.schemas_in_prompt | {_name_of_schema(settings)}
            )
        for name, mention in _SETTINGS.items():
            is_set = getattr(settings, name) != getattr(_UNSET, name)
            if is_set and mention.search(said) and _UNSUPPORTED.search(said):
                return replace(self, settings=self.settings | {name})
        return None


def _name_of_schema(settings: ModelSettings) -> str:
    return repr(settings.output_schema)


def _with_settings(request: ModelRequest, **changes: object) -> ModelRequest:
    return structs.replace(request, settings=structs.replace(request.settings, **changes))
