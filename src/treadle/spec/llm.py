"""Choosing and tuning a model: the `llm` blocks of agents and of the server, and its pool."""

from collections.abc import Collection
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from treadle.spec.accounts import AccountSpec
from treadle.spec.fields import ANY_CASE, Count, FreeForm, NoEffect, Prose, Share, Spec, ZeroIsUnset

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Positive = Annotated[float, Field(gt=0), ZeroIsUnset()]


class RateLimitSpec(Spec):
    max_retries: int = Field(2, ge=0, le=20, description="Further tries of a failed model call.")
    retry_backoff_ms: Count = Field(500, description="The first wait. It doubles each time.")
    max_wait_seconds: Count = Field(60, description="Fail at once if told to wait longer.")
    breaker_failures: Count = Field(3, description="Failed calls in a row that skip a model.")
    breaker_seconds: Positive = Field(30, description="How long a fallback then takes its place.")
    requests_per_second: Positive | None = Field(None, description="Default: no limit.")
    burst_capacity: Count = Field(1, description="Requests that may go at once after a pause.")
    tokens_per_minute: Count | None = Field(None, description="Default: no limit.")
    min_delay_ms: Count | None = Field(None, description="Between two requests.")
    queue_timeout_seconds: Count = Field(60, description="The longest wait for those limits.")
    disabled: bool = Field(False, description="Lift those limits. Retries stay.")


class PriceSpec(Spec):
    input: float = Field(ge=0, description="Dollars for a million tokens, as are the others.")
    output: float = Field(ge=0)
    cache_read: float | None = Field(None, ge=0, description="Default: `input`.")
    cache_write: float | None = Field(None, ge=0, description="Default: `input`.")


class ModelSpec(Spec):
    provider: Annotated[str, ANY_CASE] = Field(
        "", description="Or an entry of the pool. Default: the server's."
    )
    model: str = Field("", description="Default: that provider's.")
    temperature: float | None = Field(None, ge=0, le=2, description="Sent only if set.")
    max_tokens: Count | None = Field(None, description="The longest reply.")
    top_p: Share | None = Field(None, description="Sent only if set.")
    top_k: Count | None = Field(None, description="Sent only if set.")
    stop_sequences: tuple[str, ...] = Field((), description="Texts that end a reply.")
    reasoning_effort: Annotated[Effort | None, ANY_CASE] = Field(
        None, description="From `none` to `max`. Default: the model's."
    )
    output_schema: Annotated[FreeForm | None, Prose()] = Field(
        None, description="A JSON Schema that every answer has to meet."
    )
    tool_calls: Annotated[Literal["auto", "native", "prompt"], ANY_CASE] = Field(
        "auto", description="`prompt` asks for calls as JSON in the text."
    )
    cache: Annotated[Literal["5m", "1h", "off"], ANY_CASE] = Field(
        "5m", description="Or `1h` or `off`, where a vendor caches only on request."
    )
    max_context_tokens: Count | None = Field(
        None, description="The window. Default: the catalogue's, else 32,768."
    )
    reserved_output_tokens: Count | None = Field(
        None, description="Kept free for the reply. Default: a tenth of the window."
    )
    price: PriceSpec | None = Field(None, description="Default: the catalogue's.")
    timeout_seconds: Count = Field(300, description="How long a model, or a person, may be silent.")
    rate_limit: RateLimitSpec = Field(RateLimitSpec(), description="Retries and pacing.")

    @field_validator("output_schema")
    @classmethod
    def _valid_schema(cls, schema: FreeForm | None) -> FreeForm | None:
        from jsonschema import Draft202012Validator, SchemaError

        try:
            Draft202012Validator.check_schema(schema or {})
        except SchemaError as error:
            raise ValueError(f"is no valid JSON Schema: {error.message[:200]}") from None
        if schema is not None and schema.get("type") != "object":
            raise ValueError('must have "type: object" at its root, as providers demand')
        return schema


class ChoiceSpec(ModelSpec):
    @model_validator(mode="after")
    def _model_needs_provider(self) -> Self:
        if self.model and not self.provider:
            raise ValueError('names a model but no provider. Add one, such as "provider: openai"')
        return self


def _from_label(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    provider, _, model = value.partition("/")
    return {"provider": provider, "model": model} if model else {"provider": provider}


Fallback = Annotated[
    ChoiceSpec, BeforeValidator(_from_label, json_schema_input_type=ChoiceSpec | str)
]
_FALLBACK = "Tried in order when this model fails: `PROVIDER/MODEL`, a pool entry, or a block."


class LlmSpec(ChoiceSpec):
    fallback: tuple[Fallback, ...] = Field((), max_length=8, description=_FALLBACK)


class ServerLlmSpec(AccountSpec, ModelSpec):
    fallback: tuple[Fallback, ...] = Field((), max_length=8, description=_FALLBACK)
    concurrency_limit: Annotated[
        Count | None, NoEffect("use rate_limit, which paces all calls")
    ] = None


class PoolEntrySpec(AccountSpec, ModelSpec):
    name: Annotated[str, ANY_CASE] = Field(description="What agents and clients call it.")


MODEL_KEYS = frozenset(ModelSpec.model_fields)


def layered(*layers: tuple[ModelSpec, Collection[str]]) -> ModelSpec:
    """Each block with the keys that count. The last wins, and in `rate_limit` key by key."""
    keys: dict[str, Any] = {}
    limits: dict[str, Any] = {}
    for spec, wanted in layers:
        keys |= {key: value for key, value in set_keys(spec).items() if key in wanted}
        limits |= set_keys(spec.rate_limit) if "rate_limit" in wanted else {}
    keys["rate_limit"] = RateLimitSpec.model_construct(**limits)
    return ModelSpec.model_construct(**keys)


def set_keys(spec: Spec) -> dict[str, Any]:
    return {key: value for key in spec.model_fields_set if (value := getattr(spec, key)) != ""}
