"""The names of spans, attributes and metrics. OpenTelemetry's GenAI names are not stable yet."""

# The first word of a span's name
INVOKE_AGENT = "invoke_agent"
EXECUTE_TOOL = "execute_tool"
WAIT = "wait"
STEP = "step"

OPERATION = "gen_ai.operation.name"
AGENT = "gen_ai.agent.name"
AGENT_ID = "gen_ai.agent.id"
CONVERSATION = "gen_ai.conversation.id"
PROVIDER = "gen_ai.provider.name"
MODEL = "gen_ai.request.model"
FINISH_REASONS = "gen_ai.response.finish_reasons"
INPUT_TOKENS = "gen_ai.usage.input_tokens"
OUTPUT_TOKENS = "gen_ai.usage.output_tokens"
CACHE_READ_TOKENS = "gen_ai.usage.cache_read.input_tokens"
CACHE_WRITE_TOKENS = "gen_ai.usage.cache_creation.input_tokens"
TOKEN_TYPE = "gen_ai.token.type"
TOOL = "gen_ai.tool.name"
TOOL_TYPE = "gen_ai.tool.type"
CALL_ID = "gen_ai.tool.call.id"
ERROR_TYPE = "error.type"
USER = "user.id"

TRACE_ID = "treadle.trace_id"
TRACEPARENT = "treadle.traceparent"
TURN = "treadle.turn"
STEP_AGENT = "treadle.step.agent"
STEP_TURN = "treadle.step.turn"
REVISION = "treadle.revision"
SEQ = "treadle.seq"
OUTCOME = "treadle.outcome"
PURPOSE = "treadle.purpose"
FIRST_TEXT_MS = "treadle.first_text_ms"
RUN_MS = "treadle.run_ms"
RETRIES = "treadle.retries"
UNDOES = "treadle.undoes"
DECIDED_BY = "treadle.decided_by"
IS_ESTIMATE = "treadle.usage_is_estimate"
COST = "treadle.cost_usd"
UNPRICED = "treadle.unpriced_calls"
FAILURE = "treadle.failure"  # in our words, so it quotes no conversation
LEFT_OUT = "treadle.left_out"

# Content
INPUT = "gen_ai.input.messages"
OUTPUT = "gen_ai.output.messages"
ARGUMENTS = "gen_ai.tool.call.arguments"
RESULT = "gen_ai.tool.call.result"
QUESTION = "treadle.question"
ANSWER = "treadle.answer"
ERROR = "treadle.error"

# Metrics
TOKEN_USAGE = "gen_ai.client.token.usage"
OPERATION_DURATION = "gen_ai.client.operation.duration"
TIME_TO_FIRST_CHUNK = "gen_ai.client.operation.time_to_first_chunk"
TURNS = "treadle.turns"
TURN_DURATION = "treadle.turn.duration"
TOOL_CALLS = "treadle.tool.calls"
TOOL_DURATION = "treadle.tool.duration"
SPENT = "treadle.cost"
UNPRICED_CALLS = "treadle.unpriced.calls"

FINISHES = {"end": "stop", "length": "length", "blocked": "content_filter"}
TOOL_FINISH = "tool_call"
_PROVIDERS = {
    "azure-openai": "azure.ai.openai",
    "bedrock": "aws.bedrock",
    "gemini": "gcp.gemini",
    "mistral": "mistral_ai",
}


def provider_name(provider: str) -> str:
    return _PROVIDERS.get(provider, provider)


TOOL_CHARACTERS = 64  # of its name, which a model may make up


def model_operation(provider: str) -> str:
    return "generate_content" if provider == "gemini" else "chat"
