"""Checks a request against the types of the vendor's own SDK, where an unknown field is an error.

The SDKs cannot do it themselves: their TypedDicts are never checked, and most of their pydantic
models let unknown fields through.
"""

import base64
import collections.abc
import enum
import types
from functools import cache
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import pydantic
from typing_extensions import NotRequired, Required, get_type_hints, is_typeddict  # noqa: UP035

from vendors.chat import Chat
from vendors.converse import Converse
from vendors.gemini import Gemini
from vendors.messages import Messages
from vendors.responses import Responses

# Fields that a vendor takes beyond those types. Compatible servers are held to OpenAI's.
_EXTENSIONS = {
    # The SDK has dropped these, which the models before Opus 4.7 still take.
    "anthropic": {"temperature", "top_p", "top_k"},
    "deepseek": {"reasoning_content", "thinking"},
    "openrouter": {"top_k", "reasoning", "reasoning_details", "cache_control"},
    "litellm": {"top_k", "reasoning_content"},
    "vllm": {"top_k", "reasoning", "reasoning_content"},
    "llamacpp": {"top_k", "reasoning_content"},
    # Ollama's Go server reads these, and its Python client does not know them yet.
    "ollama": {"truncate", "shift", "id", "index", "tool_call_id"},
}


def problems(vendor, body):
    if isinstance(vendor, Converse):
        return _bedrock_problems(body | {"modelId": vendor.model})
    return _Checker(_EXTENSIONS.get(vendor.provider, set())).check(_type_of(vendor, body), body, "")


def _type_of(vendor, body):
    variant = "Streaming" if body.get("stream") else "NonStreaming"
    if isinstance(vendor, Messages):
        from anthropic.types import message_create_params as params

        return getattr(params, f"MessageCreateParams{variant}")
    if isinstance(vendor, Responses):
        from openai.types.responses import response_create_params as params

        return getattr(params, f"ResponseCreateParams{variant}")
    if isinstance(vendor, Gemini):
        return _gemini_request()
    if not isinstance(vendor, Chat):
        return _ollama_request()
    if vendor.provider == "mistral":
        from mistralai.client.models import ChatCompletionRequest

        return ChatCompletionRequest
    if vendor.provider == "groq":
        from groq.types.chat.completion_create_params import CompletionCreateParams

        return CompletionCreateParams
    from openai.types.chat import completion_create_params as params

    return getattr(params, f"CompletionCreateParams{variant}")


@cache
def _gemini_request():
    from google.genai import types as genai

    class Request(pydantic.BaseModel):  # the SDK builds this outer object by hand
        contents: list[genai.Content]
        systemInstruction: genai.Content | None = None
        tools: list[genai.Tool] | None = None
        toolConfig: genai.ToolConfig | None = None
        generationConfig: genai.GenerationConfig | None = None

    return Request


@cache
def _ollama_request():
    from ollama._types import ChatRequest, Message, Options, Tool

    class Turn(Message):
        images: list[bytes] | None = None

    class Function(Tool.Function):
        parameters: dict[str, Any]  # the server skips the keywords that it does not know

    class Offer(Tool):
        function: Function

    class Request(ChatRequest):  # without its alternatives that take any mapping
        tools: list[Offer] | None = None
        messages: list[Turn]
        options: Options | None = None

    return Request


@cache
def _converse_shape():
    import botocore.loaders
    import botocore.model

    description = botocore.loaders.Loader().load_service_model("bedrock-runtime", "service-2")
    return botocore.model.ServiceModel(description).operation_model("Converse").input_shape


def _bedrock_problems(body):
    from botocore.validate import ParamValidator

    shape = _converse_shape()
    report = ParamValidator().validate(body, shape).generate_report()
    return report.splitlines() or list(_outside_enums(shape, body))


def _outside_enums(shape, value):
    """botocore leaves these to the service."""
    if shape.type_name == "structure" and not shape.is_document_type:
        for name, each in value.items():
            yield from _outside_enums(shape.members[name], each)
    elif shape.type_name == "list":
        for each in value:
            yield from _outside_enums(shape.member, each)
    elif getattr(shape, "enum", None) and value not in shape.enum:
        yield f"{value!r} is no {shape.name}"


@cache
def _members(kind):
    """By their names on the wire: the type of each, and whether it is required."""
    if is_typeddict(kind):
        hints = get_type_hints(kind, include_extras=True)
        return {name: (hint, get_origin(hint) is Required) for name, hint in hints.items()}
    kind.model_rebuild()
    return {f.alias or n: (f.annotation, f.is_required()) for n, f in kind.model_fields.items()}


class _Checker:
    def __init__(self, extensions):
        self.extensions = extensions

    def check(self, kind, value, path):
        origin, arguments = get_origin(kind), get_args(kind)
        if kind in (Any, object):
            return []
        if origin in (Annotated, Required, NotRequired):
            return self.check(arguments[0], value, path)
        if hasattr(origin or kind, "__value__"):  # a type alias
            aliased = (origin or kind).__value__
            return self.check(aliased[arguments] if arguments else aliased, value, path)
        if origin in (Union, types.UnionType):
            tries = [self.check(each, value, path) for each in arguments]
            return min(tries, key=lambda found: (bool(found), _distance(found, path)))
        if is_typeddict(kind) or (isinstance(kind, type) and issubclass(kind, pydantic.BaseModel)):
            if isinstance(value, dict):
                return self._check_members(_members(kind), value, path)
        elif origin in (dict, collections.abc.Mapping):
            if isinstance(value, dict):
                return self._check_each(arguments[1], value.items(), path)
        elif origin not in (None, Literal):
            if isinstance(value, list):
                return self._check_each(arguments[0], enumerate(value), path)
        elif _is_plainly(kind, value):
            return []
        return [f"{path}: {value!r:.40} is no {getattr(kind, '__name__', kind)}"]

    def _check_each(self, kind, pairs, path):
        return [found for key, each in pairs for found in self.check(kind, each, f"{path}.{key}")]

    def _check_members(self, members, value, path):
        found = [
            f"{path}.{name}: unknown" for name in value.keys() - members.keys() - self.extensions
        ]
        for name, (kind, is_required) in members.items():
            if name in value:
                found += self.check(kind, value[name], f"{path}.{name}")
            elif is_required:
                found.append(f"{path}.{name}: missing")
        return found


def _distance(found, path):
    """To report the alternative that was meant: one of the right shape and with the right tag."""
    wrong = (f"{path}: ", f"{path}.type: ", f"{path}.role: ")
    return sum(each.startswith(wrong) for each in found), len(found)


def _is_plainly(kind, value):
    if get_origin(kind) is Literal:
        return value in get_args(kind)
    if issubclass(kind, enum.Enum):
        return isinstance(value, str) and value.upper() in kind.__members__
    if kind is bytes:
        return isinstance(value, str) and bool(base64.urlsafe_b64decode(value + "=="))
    return type(value) is kind or (kind is float and type(value) is int)
