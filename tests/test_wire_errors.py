"""What each vendor's errors mean, and that none repeats a secret."""

import pytest
from wire_support import KEY, Vendor, frame, sse

from treadle.core.errors import Fault, ProviderError


async def failure(name, *answer, **keys):
    with pytest.raises(ProviderError) as caught:
        await Vendor(name, answer, **keys).ask()
    return caught.value


def error(message="No.", **keys):
    return {"error": {"message": message, **keys}}


@pytest.mark.parametrize(
    ("fault", "status", "body", "headers"),
    [
        (Fault.AUTH, 403, {"message": "The security token is invalid"}, {}),
        (Fault.QUOTA, 400, error("Your credit balance is too low"), {}),
        (Fault.QUOTA, 400, error("You have reached your specified API usage limits"), {}),
        (Fault.QUOTA, 429, error(details={"error_code": "enforced_spend_limit_reached"}), {}),
        (Fault.QUOTA, 429, error(code="project_spend_limit_exceeded"), {}),
        (Fault.QUOTA, 429, [error(details=[{"violations": [{"quotaId": "RequestsPerDay"}]}])], {}),
        (Fault.QUOTA, 429, error(), {"x-should-retry": "false"}),
        (Fault.QUOTA, 402, "Payment required", {}),
        (Fault.RATE_LIMIT, 429, {"message": "Too many tokens, please wait"}, {}),
        (Fault.OVERFLOW, 429, error("Request too large for gpt-5.5 on tokens per min"), {}),
        (Fault.OVERFLOW, 400, error("The input token count (9) exceeds the maximum"), {}),
        (Fault.OVERFLOW, 400, {"message": "Input is too long for requested model."}, {}),
        (Fault.OVERFLOW, 400, {"message": "Prompt is too large for model with 8 maximum"}, {}),
        (Fault.OVERFLOW, 500, {"error": "the input is longer than the context length"}, {}),
        (Fault.OVERFLOW, 400, error(metadata={"raw": "prompt is too long"}), {}),
        (Fault.PASSING, 529, error(type="overloaded_error"), {}),
        (Fault.PASSING, 424, {"message": "The model failed"}, {}),
        (Fault.PASSING, 400, error(code="tool_use_failed", failed_generation="context size"), {}),
        (Fault.PASSING, 400, error(), {"x-should-retry": "true"}),
        (Fault.SETUP, 500, error(), {"x-should-retry": "false"}),
        (Fault.SETUP, 500, {"error": "model requires more system memory"}, {}),
        (Fault.SETUP, 400, error(code="model_not_found"), {}),
        (Fault.SETUP, 400, {"message": "The provided model identifier is invalid."}, {}),
        (Fault.SETUP, 301, "Moved", {}),
        (Fault.BAD_REQUEST, 500, error("image input is not supported - provide the mmproj"), {}),
        (Fault.BAD_REQUEST, 422, {"detail": [{"loc": ["x"], "msg": "No", "input": "context size"}]}, {}),
    ],
)  # fmt: skip
async def test_an_error_is_classified(fault, status, body, headers):
    assert (await failure("openai", status, body, headers)).fault == fault


@pytest.mark.parametrize(
    ("name", "body", "fault"),
    [
        ("anthropic", sse({"type": "error", **error(type="overloaded_error")}), Fault.PASSING),
        ("anthropic", sse({"type": "error", **error(type="rate_limit_error")}), Fault.RATE_LIMIT),
        ("responses", sse({"type": "error", "code": "insufficient_quota"}), Fault.QUOTA),
        ("responses", sse({"type": "response.failed", "response": error(code="context_length_exceeded")}), Fault.OVERFLOW),
        ("gemini", sse(error(code=429)), Fault.RATE_LIMIT),
        ("gemini", sse({"candidates": [{"finishReason": "MALFORMED_FUNCTION_CALL"}]}), Fault.PASSING),
        ("ollama", '{"message": {"content": "A"}}\n{"error": "runner died"}\n', Fault.PASSING),
        ("bedrock", frame("throttlingException", {"message": "Wait"}, ":exception-type"), Fault.RATE_LIMIT),
        ("bedrock", frame("validationException", {"message": "No"}, ":exception-type"), Fault.BAD_REQUEST),
    ],
)  # fmt: skip
async def test_an_error_after_a_200_is_classified(name, body, fault):
    assert (await failure(name, 200, body)).fault == fault


@pytest.mark.parametrize(
    ("body", "headers", "seconds"),
    [
        (error(), {"retry-after-ms": "250", "retry-after": "1"}, 0.25),
        (error(), {"retry-after-ms": "0", "retry-after": "1"}, 1),
        (error(), {"retry-after": "Wed, 21 Oct 2015 07:28:00 GMT"}, 0),
        (error(), {"retry-after-ms": "inf", "retry-after": "soon"}, None),
        (error(details=[{"retryDelay": "48s"}]), {}, 48),
        (error("Please try again in 1m2.5s. Or upgrade."), {}, 62.5),
        (error("Please retry after 20 seconds."), {}, 20),
        (error(), {"x-ratelimit-remaining-tokens": "0", "x-ratelimit-reset-tokens": "6ms", "x-ratelimit-reset-requests": "9s"}, 0.006),
    ],
)  # fmt: skip
async def test_the_wait_is_found_wherever_it_is_stated(body, headers, seconds):
    assert (await failure("openai", 429, body, headers)).retry_after == seconds


@pytest.mark.parametrize("status", [200, 401])
async def test_no_secret_is_repeated(status):
    keys = {"headers": {"X-Team": "Token hush", "X-Pin": 'a"b\\c'}}
    keys["base_url"] = "http://127.0.0.1:1/v1?code=in%2Fquery"
    said = f'{KEY}, hush, in%2Fquery, a"b\\c, and no hushing'

    for body in (error(said), {"error": {"echo": said}}):
        message = (await failure("openai", status, body, **keys)).message
        assert "[key], [key], [key], [key], and no hushing" in message
