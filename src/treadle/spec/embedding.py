"""The model that turns text into vectors."""

from typing import Annotated, Literal

from pydantic import Field

from treadle.spec.fields import ANY_CASE, Count, Share, Spec


class EmbeddingSpec(Spec):
    provider: Annotated[Literal["local", "ollama", "openai"] | None, ANY_CASE] = Field(
        None, description="`local`, `ollama` or `openai`. With none, searches use keywords alone."
    )
    enabled: bool = Field(True, description="If false, it is as if there were no provider.")
    model: str = Field(
        "", description="For `local`, a folder or a Hugging Face model with an ONNX file."
    )
    base_url: str = Field("", description="Default: as for that provider's chat models.")
    api_key: str = Field("", description="Likewise.", repr=False)
    dimensions: Count | None = Field(None, description="Asks the server for shorter vectors.")
    query_prefix: str = Field("", description="For models that want one, such as `query: `.")
    passage_prefix: str = Field("", description="Likewise, such as `passage: `.")
    min_similarity: Share = Field(0.25, description="The cosine below which a text is unrelated.")
    timeout_seconds: float = Field(
        5, gt=0, le=600, description="For a query's vector. After it, keywords alone are used."
    )
    sessions: bool = Field(True, description="Embed messages too, for `recall` and session search.")

    @property
    def is_on(self) -> bool:
        return bool(self.provider and self.enabled)
