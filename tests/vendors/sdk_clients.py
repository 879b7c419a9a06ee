"""Each vendor's own SDK as a client of our stand-in for it, to keep the stand-ins honest."""

import json
from contextlib import closing

from vendors.converse import REGION

_MESSAGES = [{"role": "user", "content": "Go"}]


def calls_read_by_sdk(vendor):
    """The text of one streamed reply, and its calls as (name, arguments)."""
    is_responses = vendor.settings.get("api") == "responses"
    return _READERS["responses" if is_responses else vendor.provider](vendor)


def _anthropic(vendor):
    from anthropic import Anthropic

    with (
        Anthropic(base_url=vendor.url, api_key=vendor.key) as client,
        client.messages.stream(model=vendor.model, max_tokens=99, messages=_MESSAGES) as stream,
    ):
        *_, text, call = stream.get_final_message().content
    return text.text, [(call.name, call.input)]


def _responses(vendor):
    from openai import OpenAI

    with (
        OpenAI(base_url=f"{vendor.url}/v1", api_key=vendor.key) as client,
        client.responses.stream(model=vendor.model, input=_MESSAGES) as stream,
    ):
        response = stream.get_final_response()
    call = response.output[-1]
    return response.output_text, [(call.name, json.loads(call.arguments))]


def _openai(vendor):
    from openai import OpenAI

    with (
        OpenAI(base_url=f"{vendor.url}/v1", api_key=vendor.key) as client,
        client.chat.completions.stream(model=vendor.model, messages=_MESSAGES) as stream,
    ):
        return _joined([stream.get_final_completion().choices[0].message])


def _groq(vendor):
    from groq import Groq

    with Groq(base_url=vendor.url, api_key=vendor.key) as client:
        chunks = client.chat.completions.create(model=vendor.model, messages=_MESSAGES, stream=True)
        return _joined([chunk.choices[0].delta for chunk in chunks])


def _mistral(vendor):
    from mistralai.client import Mistral

    with Mistral(server_url=vendor.url, api_key=vendor.key) as client:
        events = client.chat.stream(model=vendor.model, messages=_MESSAGES)
        return _joined([event.data.choices[0].delta for event in events])


def _ollama(vendor):
    from ollama import Client

    with Client(vendor.url, headers={"authorization": f"Bearer {vendor.key}"}) as client:
        return _joined([line.message for line in client.chat(vendor.model, _MESSAGES, stream=True)])


def _joined(messages):
    text = "".join(each.content for each in messages if isinstance(each.content, str))
    calls = [call.function for each in messages for call in each.tool_calls or ()]
    return text, [(call.name, _parsed(call.arguments)) for call in calls]


def _parsed(arguments):
    return json.loads(arguments) if isinstance(arguments, str) else arguments


def _gemini(vendor):
    from google.genai import Client

    options = {"base_url": vendor.url, "api_version": "v1beta"}
    with Client(vertexai=False, api_key=vendor.key, http_options=options) as client:
        chunks = client.models.generate_content_stream(model=vendor.model, contents="Go")
        parts = [part for chunk in chunks for part in chunk.parts]
    calls = [part.function_call for part in parts if part.function_call]
    return "".join(part.text or "" for part in parts), [(call.name, call.args) for call in calls]


def _bedrock(vendor):
    from botocore.config import Config
    from botocore.session import Session

    client = Session().create_client(
        "bedrock-runtime",
        REGION,
        endpoint_url=vendor.url,
        aws_access_key_id=vendor.access_key,
        aws_secret_access_key=vendor.secret_key,
        aws_session_token=vendor.key,
        config=Config(signature_version="v4", defaults_mode="standard"),
    )
    with closing(client):
        messages = [{"role": "user", "content": [{"text": "Go"}]}]
        events = list(client.converse_stream(modelId=vendor.model, messages=messages)["stream"])
    deltas = [
        event["contentBlockDelta"]["delta"] for event in events if "contentBlockDelta" in event
    ]
    (start,) = [
        event["contentBlockStart"]["start"] for event in events if "contentBlockStart" in event
    ]
    arguments = "".join(delta["toolUse"]["input"] for delta in deltas if "toolUse" in delta)
    text = "".join(delta.get("text", "") for delta in deltas)
    return text, [(start["toolUse"]["name"], json.loads(arguments))]


_READERS = {
    "anthropic": _anthropic,
    "responses": _responses,
    "openai": _openai,
    "groq": _groq,
    "mistral": _mistral,
    "ollama": _ollama,
    "gemini": _gemini,
    "bedrock": _bedrock,
}
