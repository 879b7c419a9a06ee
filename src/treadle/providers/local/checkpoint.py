"""Reading a model folder in Hugging Face's layout, and refusing what would not run right."""

from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct

from treadle.core.errors import Fault, ProviderError
from treadle.providers.local.source import DEFAULT_MODEL

T = TypeVar("T")
Positive = Annotated[int, Meta(gt=0)]

WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
REQUIRED_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json")
SMALL_FILES = (
    *REQUIRED_FILES,
    "generation_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
)


class _Kind(Struct):
    model_type: str = "unknown"


class _Rope(Struct):
    rope_type: str | None = None
    type: str | None = None  # the older spelling
    rope_theta: float | None = None


class _Index(Struct):
    weight_map: dict[str, str]


class Endings(Struct):
    eos_token_id: int | list[int] | None = None


class Config(Struct):
    """The defaults are those of Transformers."""

    hidden_size: Positive
    intermediate_size: Positive
    num_attention_heads: Positive
    num_hidden_layers: Positive
    vocab_size: Positive
    num_key_value_heads: Positive | None = None
    head_dim: Positive | None = None
    max_position_embeddings: Positive = 2048
    hidden_act: str = "silu"
    rms_norm_eps: float = 1e-6
    rope_theta: float = 10_000.0
    rope_scaling: _Rope | None = None
    rope_parameters: _Rope | None = None
    partial_rotary_factor: float = 1.0
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False
    quantization_config: dict[str, Any] | None = None

    @property
    def rope(self) -> _Rope:
        return self.rope_scaling or self.rope_parameters or _Rope()

    def unsupported_feature(self) -> str | None:
        scaling = self.rope.rope_type or self.rope.type or "default"
        head_size = self.hidden_size // self.num_attention_heads
        features = {
            f"rope scaling of type {scaling}": scaling != "default",
            "partial rotary embeddings": self.partial_rotary_factor != 1,
            f"the activation {self.hidden_act}": self.hidden_act != "silu",
            "bias terms": self.attention_bias or self.mlp_bias,
            "a head size of its own": self.head_dim not in (None, head_size),
            "weights that are already quantized": self.quantization_config is not None,
        }
        return next((feature for feature, used in features.items() if used), None)


class Checkpoint(Struct, frozen=True):
    name: str
    folder: Path

    def config(self) -> Config:
        if (kind := self.read("config.json", _Kind).model_type) != "llama":
            raise self.unsupported(f"it has the {kind} architecture, and only llama is supported")
        config = self.read("config.json", Config)
        if feature := config.unsupported_feature():
            raise self.unsupported(f"it uses {feature}")
        return config

    def weight_files(self) -> list[str]:
        if self.has(WEIGHTS) or not self.has(WEIGHTS_INDEX):
            return [WEIGHTS]
        shards = sorted(set(self.read(WEIGHTS_INDEX, _Index).weight_map.values()))
        if any(Path(shard).name != shard for shard in shards):
            raise self.damaged(WEIGHTS_INDEX, "it names a file in another folder")
        return shards

    def missing_files(self) -> list[str]:
        return [file for file in (*REQUIRED_FILES, *self.weight_files()) if not self.has(file)]

    def has(self, file: str) -> bool:
        return (self.folder / file).is_file()

    def text(self, file: str) -> str:
        try:
            return (self.folder / file).read_text(encoding="utf-8")
        except FileNotFoundError:
            raise self.unsupported(f"it has no {file}") from None
        except (OSError, UnicodeError) as error:
            raise self.damaged(file, error) from error

    def read(self, file: str, shape: type[T]) -> T:
        try:
            return msgspec.json.decode(self.text(file), type=shape)
        except msgspec.DecodeError as error:
            raise self.damaged(file, error) from error

    def unsupported(self, reason: str) -> ProviderError:
        return ProviderError(
            Fault.SETUP,
            f"The local provider cannot run {self.name}: {reason}. Choose a Llama chat model in "
            f"safetensors, such as {DEFAULT_MODEL}, or serve this one with Ollama",
        )

    def damaged(self, file: str, reason: object) -> ProviderError:
        return ProviderError(
            Fault.SETUP,
            f"{self.folder / file} cannot be used ({reason}). Get a fresh copy of {self.name}",
        )
