"""The keys of an agent's documents."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from treadle.spec.fields import ANY_CASE, Share, Spec

MAX_RESULTS = 50


def _as_text(value: Any) -> Any:
    """In the short form, a bare list of folders, the reader takes 2024 for a number."""
    return json.dumps(value) if isinstance(value, int | float) else value


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


_Text = Annotated[str, BeforeValidator(_as_text)]
_Globs = Annotated[tuple[_Text, ...], BeforeValidator(_as_list), Field(max_length=100)]


class DocumentFolderSpec(Spec):
    path: _Text = Field(description="Absolute, or from the project. A bare path is the same.")
    include: _Globs = Field((), description="The only files to index, by `glob*`. Default: all.")
    exclude: _Globs = Field((), description="Files and folders to leave out, by `glob*`.")
    metadata: dict[str, _Text] = Field(
        {}, max_length=32, description="Labels of all its documents, for filters."
    )

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str | int | float) else value

    @field_validator("path")
    @classmethod
    def _is_a_path(cls, path: str) -> str:
        if not path.strip() or "\0" in path or len(path) > 1024:
            raise ValueError("must name a folder, such as docs")
        return path.replace("\\", "/")


class KnowledgeSpec(Spec):
    folders: Annotated[tuple[DocumentFolderSpec, ...], BeforeValidator(_as_list)] = Field(
        max_length=100,
        description="Of Markdown, text, PDF and CSV files. `knowledge: [a, b]` is the same.",
    )
    passage_characters: int = Field(
        1000, ge=100, le=3500, description="The characters of a passage."
    )
    overlap_characters: int | None = Field(
        None, ge=0, description="The characters that two passages share. Default: a tenth."
    )
    limit: int = Field(5, ge=1, le=MAX_RESULTS, description="Passages, unless a search says.")
    min_score: Share = Field(0, description="The least score, unless a search says.")
    rerank: bool = Field(False, description="The classifier model orders each search's passages.")
    index: Annotated[Literal["sqlite", "lancedb"], ANY_CASE] = Field(
        "sqlite", description="Or `lancedb`, which is not encrypted."
    )

    @property
    def overlap(self) -> int:
        return (
            self.passage_characters // 10
            if self.overlap_characters is None
            else self.overlap_characters
        )

    @model_validator(mode="before")
    @classmethod
    def _from_list(cls, value: Any) -> Any:
        return {"folders": value} if isinstance(value, list | str) else value

    @model_validator(mode="after")
    def _is_usable(self) -> Self:
        if not self.folders:
            raise ValueError("needs at least one folder")
        if self.overlap > self.passage_characters // 2:
            raise ValueError(
                'has a "overlap_characters" of more than half its "passage_characters". Lower it'
            )
        return self
