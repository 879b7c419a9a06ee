"""The vendors that we can call: where each is, and how it is set up."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from treadle.providers.wires import dialects
from treadle.providers.wires.anthropic import Anthropic
from treadle.providers.wires.base import Wire
from treadle.providers.wires.bedrock import Bedrock
from treadle.providers.wires.chat import Chat
from treadle.providers.wires.gemini import Gemini
from treadle.providers.wires.ollama import Ollama


@dataclass(frozen=True, eq=False)
class Vendor:
    """Its settings go by several names: variables in capitals, and keys of an `llm` block."""

    name: str
    default_model: str  # none where only the operator can know it
    catalogue_id: str  # in genai-prices
    wire: Wire = field(repr=False)
    origin: str  # none if there is no usual address
    root: str = ""  # the path of the API, for an address that lacks it
    keys: tuple[str, ...] = ()
    addresses: tuple[str, ...] = ()
    models: tuple[str, ...] = ()
    key_header: str = ""  # default: the key is a bearer token
    tokens: tuple[str, ...] = ()  # bearer tokens that stand in for a key
    is_self_hosted: bool = False
    sees_images: bool = True
    lists_its_models: bool = True  # under the names that calls use


def _chat(
    name: str, model: str, dialect: dialects.Dialect, origin: str, root: str, catalogue_id: str
) -> Vendor:
    """A vendor whose settings are named after it."""
    return Vendor(
        name,
        model,
        catalogue_id,
        Chat(dialect),
        origin,
        root,
        keys=(f"{name.upper()}_API_KEY", *([f"{name}_api_key"] if origin else [])),
        addresses=(f"{name.upper()}_BASE_URL",),
        models=(f"{name}_model",) if origin else (),
        is_self_hosted=not origin,
        sees_images=dialect.rules.sees_images,
        lists_its_models=name != "llamacpp",
    )


OPENAI = Vendor(
    "openai",
    "gpt-5.4-mini",
    "openai",
    Chat(),
    "https://api.openai.com/v1",
    keys=("OPENAI_API_KEY", "openai_api_key"),
    addresses=(
        *("OPENAI_BASE_URL", "OPENAI_API_ENDPOINT", "LOOM_LLM_OPENAI_ENDPOINT"),
        "openai_base_url",
    ),
    models=("openai_model",),
)
ANTHROPIC = Vendor(
    "anthropic",
    "claude-sonnet-4-6",
    "anthropic",
    Anthropic(),
    "https://api.anthropic.com",
    "/v1",
    keys=("ANTHROPIC_API_KEY", "anthropic_api_key"),
    addresses=("ANTHROPIC_BASE_URL", "ANTHROPIC_API_ENDPOINT"),
    models=("anthropic_model",),
    key_header="x-api-key",
    tokens=("ANTHROPIC_AUTH_TOKEN",),
)
GEMINI = Vendor(
    "gemini",
    "gemini-3.8-flash",
    "google",
    Gemini(),
    "https://generativelanguage.googleapis.com",
    "/v1beta",
    keys=("GOOGLE_API_KEY", "GEMINI_API_KEY", "gemini_api_key"),
    addresses=("GOOGLE_GEMINI_BASE_URL",),
    models=("gemini_model",),
    key_header="x-goog-api-key",
)
AZURE = Vendor(
    "azure-openai",
    "",
    "azure",
    Chat(dialects.AZURE),
    "",
    "/openai/v1",
    keys=("AZURE_OPENAI_API_KEY", "azure_openai_api_key"),
    addresses=("AZURE_OPENAI_ENDPOINT", "azure_openai_endpoint"),
    models=("AZURE_OPENAI_DEPLOYMENT_ID", "azure_openai_deployment_id"),
    key_header="api-key",
    tokens=("AZURE_OPENAI_AD_TOKEN", "AZURE_OPENAI_ENTRA_TOKEN", "azure_openai_entra_token"),
    lists_its_models=False,
)
GROQ = _chat(
    "groq", "openai/gpt-oss-120b", dialects.GROQ, "https://api.groq.com", "/openai/v1", "groq"
)
BEDROCK = Vendor(
    "bedrock",
    "us.anthropic.claude-sonnet-4-6",
    "aws",
    Bedrock(),
    "https://bedrock-runtime.{region}.amazonaws.com",
    keys=("AWS_BEARER_TOKEN_BEDROCK", "bedrock_bearer_token"),
    addresses=("AWS_ENDPOINT_URL_BEDROCK_RUNTIME",),
    models=("bedrock_model_id",),
)
OLLAMA = Vendor(
    "ollama",
    "llama3.1:8b",
    "",
    Ollama(),
    "http://127.0.0.1:11434",
    keys=("OLLAMA_API_KEY",),
    addresses=("OLLAMA_HOST", "OLLAMA_ENDPOINT", "ollama_endpoint"),
    models=("ollama_model",),
    is_self_hosted=True,
)
LITELLM = Vendor(
    "litellm",
    "",
    "",
    Chat(dialects.LITELLM),
    "",
    "/v1",
    keys=("LITELLM_API_KEY", "LITELLM_PROXY_API_KEY", "litellm_api_key"),
    addresses=(
        *("LITELLM_BASE_URL", "LITELLM_ENDPOINT", "LITELLM_PROXY_API_BASE"),
        "litellm_endpoint",
    ),
    models=("LITELLM_MODEL", "litellm_model"),
)
# In the order in which one becomes the default.
_ALL = (
    OPENAI,
    ANTHROPIC,
    GEMINI,
    AZURE,
    BEDROCK,
    _chat(
        "mistral",
        "mistral-large-latest",
        dialects.MISTRAL,
        "https://api.mistral.ai",
        "/v1",
        "mistral",
    ),
    GROQ,
    _chat(
        "deepseek",
        "deepseek-v4-flash",
        dialects.DEEPSEEK,
        "https://api.deepseek.com",
        "",
        "deepseek",
    ),
    _chat(
        "openrouter",
        "openai/gpt-5.4-mini",
        dialects.OPENROUTER,
        "https://openrouter.ai",
        "/api/v1",
        "openrouter",
    ),
    Vendor(
        "huggingface",
        "openai/gpt-oss-120b",
        "",
        Chat(dialects.HUGGINGFACE),
        "https://router.huggingface.co",
        "/v1",
        keys=("HUGGINGFACE_API_KEY", "HF_TOKEN", "huggingface_token"),
        addresses=("HUGGINGFACE_BASE_URL",),
        models=("huggingface_model",),
    ),
    LITELLM,
    _chat("vllm", "", dialects.VLLM, "", "/v1", ""),
    _chat("llamacpp", "default", dialects.LLAMACPP, "", "/v1", ""),
    OLLAMA,
)
VENDORS: Mapping[str, Vendor] = {vendor.name: vendor for vendor in _ALL} | {"azureopenai": AZURE}
