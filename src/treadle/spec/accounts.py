"""Where each provider is, and the server's credentials for it. No agent's file has these."""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from treadle.spec.fields import ANY_CASE, Spec

_HEADER_NAME = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
_OURS = ("host", "content-length", "transfer-encoding", "accept-encoding")


def _sendable(headers: dict[str, str]) -> dict[str, str]:
    for name, value in headers.items():
        if not _HEADER_NAME.fullmatch(name):
            raise ValueError("has a name with a space or another character of no header")
        if name.lower() in _OURS:
            raise ValueError(f'cannot set "{name}". Remove it')
        if not re.fullmatch(r"[ -~]*", value.strip()):
            raise ValueError(f'must give "{name}" one line of ASCII')
    return headers


Headers = Annotated[dict[str, str], AfterValidator(_sendable)]


def _secret(variable: str) -> Any:
    return Field("", repr=False, description=f"Or `{variable}`.")


def _model() -> Any:
    return Field("", description="The default model of this provider.")


class AccountSpec(Spec):
    base_url: str = Field("", description="The address of this block's `provider`.")
    api_key: str = Field("", repr=False, description="The key of this block's `provider`.")
    headers: Headers = Field({}, repr=False, description="Sent to this block's `provider`.")
    api: Annotated[Literal["responses", "chat"] | None, ANY_CASE] = Field(
        None, description="Default: `responses` at OpenAI itself, else `chat`."
    )
    openai_api_key: str = _secret("OPENAI_API_KEY")
    openai_base_url: str = Field("", description="Or `OPENAI_BASE_URL`. Ends in `/v1`.")
    openai_model: str = _model()
    ollama_endpoint: str = Field("", description="Or `OLLAMA_HOST`.")
    ollama_model: str = _model()
    anthropic_api_key: str = _secret("ANTHROPIC_API_KEY")
    anthropic_model: str = _model()
    gemini_api_key: str = _secret("GEMINI_API_KEY")
    gemini_model: str = _model()
    mistral_api_key: str = _secret("MISTRAL_API_KEY")
    mistral_model: str = _model()
    groq_api_key: str = _secret("GROQ_API_KEY")
    groq_model: str = _model()
    deepseek_api_key: str = _secret("DEEPSEEK_API_KEY")
    deepseek_model: str = _model()
    openrouter_api_key: str = _secret("OPENROUTER_API_KEY")
    openrouter_model: str = _model()
    huggingface_token: str = _secret("HF_TOKEN")
    huggingface_model: str = _model()
    litellm_endpoint: str = Field("", description="Or `LITELLM_BASE_URL`.")
    litellm_api_key: str = _secret("LITELLM_API_KEY")
    litellm_model: str = _model()
    litellm_extra_headers: Headers = Field({}, repr=False, description="Sent with each request.")
    azure_openai_endpoint: str = Field("", description="Or `AZURE_OPENAI_ENDPOINT`.")
    azure_openai_deployment_id: str = _model()
    azure_openai_api_key: str = _secret("AZURE_OPENAI_API_KEY")
    azure_openai_entra_token: str = _secret("AZURE_OPENAI_AD_TOKEN")
    azure_openai_api_version: str = Field(
        "", description="Or `OPENAI_API_VERSION`. Default: the v1 API, which has no dates."
    )
    bedrock_region: str = Field("", description="Or `AWS_REGION`. Default: `us-west-2`.")
    bedrock_model_id: str = _model()
    bedrock_profile: str = Field("", description="Or `AWS_PROFILE`.")
    bedrock_access_key_id: str = _secret("AWS_ACCESS_KEY_ID")
    bedrock_secret_access_key: str = _secret("AWS_SECRET_ACCESS_KEY")
    bedrock_session_token: str = _secret("AWS_SESSION_TOKEN")
    bedrock_bearer_token: str = _secret("AWS_BEARER_TOKEN_BEDROCK")
