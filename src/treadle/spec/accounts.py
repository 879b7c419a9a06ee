"""Where each provider is, and the server's credentials for it. No agent's file has these."""

from typing import Annotated

from pydantic import Field

from treadle.spec.fields import FreeForm, NoEffect, Spec, not_yet


def _later(provider: str) -> NoEffect:
    return not_yet(f"{provider} provider")


class AccountSpec(Spec):
    base_url: str = Field("", description="The address of this block's `provider`.")
    api_key: str = Field("", repr=False, description="The key of this block's `provider`.")
    openai_api_key: str = Field("", repr=False, description="Or `OPENAI_API_KEY`.")
    openai_base_url: str = Field("", description="Or `OPENAI_BASE_URL`. Ends in `/v1`.")
    openai_model: str = Field("", description="The default model of this provider.")
    ollama_endpoint: str = Field("", description="Or `OLLAMA_HOST`.")
    ollama_model: str = Field("", description="The default model of this provider.")
    mistral_api_key: Annotated[str, _later("mistral")] = Field("", repr=False)
    mistral_model: Annotated[str, _later("mistral")] = ""
    anthropic_api_key: Annotated[str, _later("anthropic")] = Field("", repr=False)
    anthropic_model: Annotated[str, _later("anthropic")] = ""
    gemini_api_key: Annotated[str, _later("gemini")] = Field("", repr=False)
    gemini_model: Annotated[str, _later("gemini")] = ""
    huggingface_token: Annotated[str, _later("huggingface")] = Field("", repr=False)
    huggingface_model: Annotated[str, _later("huggingface")] = ""
    litellm_endpoint: Annotated[str, _later("litellm")] = ""
    litellm_api_key: Annotated[str, _later("litellm")] = Field("", repr=False)
    litellm_model: Annotated[str, _later("litellm")] = ""
    litellm_extra_headers: Annotated[FreeForm, _later("litellm")] = Field({}, repr=False)
    azure_openai_endpoint: Annotated[str, _later("azure-openai")] = ""
    azure_openai_deployment_id: Annotated[str, _later("azure-openai")] = ""
    azure_openai_api_key: Annotated[str, _later("azure-openai")] = Field("", repr=False)
    azure_openai_entra_token: Annotated[str, _later("azure-openai")] = Field("", repr=False)
    bedrock_region: Annotated[str, _later("bedrock")] = ""
    bedrock_model_id: Annotated[str, _later("bedrock")] = ""
    bedrock_profile: Annotated[str, _later("bedrock")] = ""
    bedrock_access_key_id: Annotated[str, _later("bedrock")] = Field("", repr=False)
    bedrock_secret_access_key: Annotated[str, _later("bedrock")] = Field("", repr=False)
    bedrock_session_token: Annotated[str, _later("bedrock")] = Field("", repr=False)
    bedrock_bearer_token: Annotated[str, _later("bedrock")] = Field("", repr=False)
