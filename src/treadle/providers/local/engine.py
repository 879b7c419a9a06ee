"""A loaded model. Everything here blocks."""

from collections.abc import Callable
from typing import Any

import ctranslate2

from treadle.core.errors import Fault, ProviderError
from treadle.core.model import Finished, ModelRequest, ModelSettings, Usage
from treadle.providers.local.chat import ChatFormat
from treadle.providers.local.checkpoint import Checkpoint
from treadle.providers.local.reply import Reply
from treadle.providers.local.source import Source
from treadle.providers.prompted_tools import system_with_schema, with_tools_in_prompt

ENGINE_FOLDER = "ctranslate2"

# Computing in int8 would round the activations too. That spoils a third of SmolLM2-1.7B's
# choices of token, and all of them on x86 without VNNI, where the sums saturate.
_COMPUTE_TYPE = "float32"
_DEFAULT_MAX_TOKENS = 512
_SAMPLING_TEMPERATURE = 0.7  # when only top_p or top_k asks for sampling


class Engine:
    def __init__(self, source: Source) -> None:
        self._name = source.name
        try:
            checkpoint = Checkpoint(source.name, source.converted)
            self._config = checkpoint.config()
            self._chat = ChatFormat(checkpoint)
            self._generator = ctranslate2.Generator(
                str(source.converted / ENGINE_FOLDER), compute_type=_COMPUTE_TYPE
            )
        except (ProviderError, RuntimeError, ValueError, MemoryError) as error:
            raise ProviderError(
                Fault.SETUP,
                f"{source.name} could not be loaded. If memory is not short, "
                f"delete {source.converted} to have it converted again",
                said=str(error),
            ) from error

    def generate(
        self, request: ModelRequest, show: Callable[[str], None], unwanted: Callable[[], bool]
    ) -> Finished:
        """Calls `show` with each piece of text, and stops early once `unwanted` says so."""
        settings, plain = request.settings, with_tools_in_prompt(request)
        if any(message.images for message in plain.messages):
            raise ProviderError(Fault.BAD_REQUEST, "This model cannot see images")
        prompt = self._chat.encode(system_with_schema(plain), plain.messages)
        limit = min(settings.max_tokens or _DEFAULT_MAX_TOKENS, self._room_after(prompt))
        reply = Reply(settings.stop, parse_calls=bool(request.tools), show=show)
        decoder = self._chat.decoder()
        generated: list[int] = []

        def on_token(step: Any) -> bool:
            generated.append(step.token_id)
            if step.token_id not in self._chat.end_tokens:
                reply.add(decoder.step(step.token_id) or "")
            return reply.stopped or unwanted()

        try:
            self._generator.generate_batch(
                [[str(token) for token in prompt]],
                include_prompt_in_result=False,
                max_length=limit,
                end_token=self._chat.end_tokens,
                callback=on_token,
                **self._sampling(settings),
            )
        except (RuntimeError, ValueError, MemoryError) as error:
            raise ProviderError(
                Fault.BAD_REQUEST,
                f"{self._name} failed on a prompt of {len(prompt):,} tokens. "
                "Check the sampling settings and the free memory",
                said=str(error),
            ) from error
        text, calls = reply.finish()
        ended = reply.stopped or generated[-1] in self._chat.end_tokens
        return Finished(
            text, calls, Usage(len(prompt), len(generated)), "end" if ended else "length"
        )

    def close(self) -> None:
        """Frees the weights, and waits for CTranslate2's own thread to end.

        That thread takes the GIL to let go of `on_token` some time after `generate` has returned.
        It would abort the process if Python were exiting by then, or if that freed the generator.
        """
        del self._generator

    def _room_after(self, prompt: list[int]) -> int:
        window = self._config.max_position_embeddings
        if len(prompt) >= window:
            raise ProviderError(
                Fault.OVERFLOW,
                f"The prompt has {len(prompt):,} tokens, and {self._name} takes {window:,} "
                "with its reply. Send less, or choose a model with a larger window",
            )
        return window - len(prompt)

    def _sampling(self, settings: ModelSettings) -> dict[str, float]:
        temperature = settings.temperature
        if temperature is None and (settings.top_p is not None or settings.top_k is not None):
            temperature = _SAMPLING_TEMPERATURE
        if not temperature or settings.top_p == 0:
            return {"sampling_topk": 1}  # greedy, which small models are most reliable with
        return {
            "sampling_temperature": temperature,
            "sampling_topk": min(settings.top_k or 0, self._config.vocab_size),  # 0 means all
            "sampling_topp": settings.top_p or 1,
        }
