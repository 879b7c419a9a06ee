"""How the servers that speak Chat Completions differ."""

from dataclasses import dataclass, field, replace

# For each trouble: the status, the message, and the other fields of the error.
OPENAI_ERRORS = {
    "auth": (401, "Incorrect API key provided.", {"code": "invalid_api_key"}),
    "quota": (
        429,
        "You exceeded your current quota, please check your plan and billing details.",
        {"type": "insufficient_quota", "code": "insufficient_quota"},
    ),
    "rate_limit": (429, "Rate limit reached.", {"type": "tokens", "code": "rate_limit_exceeded"}),
    "overflow": (
        400,
        "Your input exceeds the context window of this model.",
        {"code": "context_length_exceeded"},
    ),
    "bad_request": (400, "", {}),
    "no_model": (404, "The model does not exist.", {"code": "model_not_found"}),
    "passing": (503, "Overloaded.", {"type": "server_error", "code": "server_is_overloaded"}),
}
EFFORTS = "none minimal low medium high xhigh max"
_TOO_LONG = "This model's maximum context length is 8000 tokens. However, you requested 9000."
_NO_CREDIT = (402, "Insufficient Balance", {"code": 402})


@dataclass(frozen=True)
class Dialect:
    base: str = "/v1"
    path: str = "/v1/chat/completions"
    key_header: str = ""  # beside Bearer
    body: str = "max_tokens stream_options"  # the fields that not everybody takes
    assistant: str = ""  # the same for an assistant's message
    efforts: str = EFFORTS
    new_id: str = "call_{:.24}"  # of letters, the tool's name and the call's index
    id_pattern: str = r".+"
    reasoning: str = ""  # the field, or "chunks" or "tags" in the content
    echoes: bool = False
    is_openai: bool = False  # so the rules of its reasoning models hold
    whole_calls: bool = False
    usage_unasked: bool = False  # and then on the finishing chunk
    opening: str = ""  # what a stream starts with: "blank" or "comment"
    never_adjacent: tuple[tuple[str, str], ...] = ()
    formats: str = "text json_object json_schema"
    takes_images: bool = True
    unknown_field_status: int = 400
    wraps_errors: bool = True
    error_type: str = "application/json"
    errors: dict = field(default_factory=dict)  # None where it has no such trouble


OPENAI = Dialect(
    body="max_completion_tokens stream_options store prompt_cache_key",
    id_pattern=r".{1,40}",
    is_openai=True,
)
DIALECTS = {
    "openai": OPENAI,
    "azure-openai": replace(
        OPENAI,
        base="",
        path=r"/openai/v1/chat/completions|/openai/deployments/{model}/chat/completions\?api-version=.+",
        key_header="api-key",
        opening="blank",
    ),
    "mistral": Dialect(
        body="max_tokens prompt_cache_key top_k",
        new_id="{:.9}",
        id_pattern=r"[a-zA-Z0-9]{9}",
        reasoning="chunks",
        echoes=True,
        whole_calls=True,
        usage_unasked=True,
        never_adjacent=(("tool", "user"),),
        unknown_field_status=422,
        wraps_errors=False,
        errors={
            "overflow": (400, "Prompt contains 9000 tokens, too large for model with 8000", {}),
            "no_model": (400, "Invalid model", {"type": "invalid_model", "code": "1500"}),
            "quota": None,
        },
    ),
    "groq": Dialect(
        base="",
        path="/openai/v1/chat/completions",
        body="max_completion_tokens max_tokens stream_options reasoning_format include_reasoning",
        assistant="reasoning",
        efforts="low medium high",
        new_id="fc_{:.36}",
        reasoning="reasoning",
        whole_calls=True,
        usage_unasked=True,
        errors={
            "overflow": (400, "Please reduce the length of the messages or completion.", {}),
            "quota": None,
        },
    ),
    "deepseek": Dialect(
        base="",
        path="/chat/completions",
        body="max_tokens stream_options thinking",
        assistant="reasoning_content",
        new_id="call_00_{:.24}",
        reasoning="reasoning_content",
        echoes=True,
        formats="text json_object",
        takes_images=False,
        error_type="application/octet-stream",
        errors={"overflow": (400, _TOO_LONG, {}), "quota": _NO_CREDIT},
    ),
    "openrouter": Dialect(
        base="/api/v1",
        path="/api/v1/chat/completions",
        body="max_tokens stream_options reasoning top_k cache_control prompt_cache_key",
        assistant="reasoning reasoning_details",
        new_id="toolu_bdrk_01{:.22}",
        id_pattern=r"[a-zA-Z0-9_-]+",
        reasoning="reasoning_details",
        echoes=True,
        usage_unasked=True,
        opening="comment",
        errors={
            "overflow": (400, "Provider returned error", {"metadata": {"raw": _TOO_LONG}}),
            "quota": _NO_CREDIT,
        },
    ),
    "huggingface": Dialect(
        new_id="functions.{1}:{2}",
        reasoning="tags",
        errors={"overflow": (400, _TOO_LONG, {}), "quota": _NO_CREDIT},
    ),
    "litellm": Dialect(
        base="",
        path="(/v1)?/chat/completions",
        body="max_tokens max_completion_tokens stream_options top_k prompt_cache_key",
        assistant="reasoning_content",
        reasoning="reasoning_content",
        errors={"overflow": (400, f"litellm.ContextWindowExceededError: {_TOO_LONG}", {})},
    ),
    "vllm": Dialect(
        body="max_tokens stream_options top_k",
        assistant="reasoning reasoning_content",
        new_id="chatcmpl-tool-{:.32}",
        reasoning="reasoning",
        never_adjacent=(("user", "user"), ("assistant", "assistant")),
        errors={"overflow": (400, _TOO_LONG, {"code": 400}), "quota": None},
    ),
    "llamacpp": Dialect(
        body="max_tokens stream_options top_k",
        assistant="reasoning_content",
        new_id="{:.32}",
        reasoning="reasoning_content",
        errors={
            "overflow": (
                400,
                "request (9000 tokens) exceeds the available context size (8000 tokens)",
                {"type": "exceed_context_size_error", "code": 400, "n_ctx": 8000},
            ),
            "quota": None,
        },
    ),
}
