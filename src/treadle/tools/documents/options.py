"""The options of parse_document, as a model gives them."""

import re
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field
from pydantic.json_schema import SkipJsonSchema

_DELIMITER_NAMES = {"\\t": "\t", "tab": "\t", "comma": ",", "semicolon": ";", "pipe": "|"}
_PAGE_RANGE = re.compile(r"\s*([1-9][0-9]{0,8})\s*(?:(-)\s*([1-9][0-9]{0,8})?\s*)?")
_LAST_PAGE = 10**9


def _delimiter(text: str) -> str:
    text = _DELIMITER_NAMES.get(text.lower(), text)
    if len(text) > 1 or text in ('"', "\r", "\n"):
        raise ValueError("it must be one character, such as ; or a tab")
    return text


def _as_text(pages: Any) -> Any:
    if isinstance(pages, list):
        return ",".join(map(str, pages))
    return str(pages) if isinstance(pages, int) else pages


def _ranges(text: str) -> list[tuple[int, int]]:
    ranges = []
    for part in [] if text.strip().lower() in ("", "all") else text.split(","):
        match = _PAGE_RANGE.fullmatch(part)
        if not match or (match[3] and int(match[3]) < int(match[1])):
            raise ValueError('pages count from 1, and are written as "1-3,7,10-"')
        ranges.append((int(match[1]), int(match[3] or (_LAST_PAGE if match[2] else match[1]))))
    return ranges


def _pages(text: str) -> str:
    _ranges(text)
    return text


def _as_list(names: Any) -> Any:
    return [names] if isinstance(names, str) else names


class Options(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True)

    delimiter: Annotated[str, AfterValidator(_delimiter)] = Field("", description="Or detected.")
    encoding: str = Field("", max_length=40, description="Or detected.")
    has_headers: bool = True
    max_rows: int = Field(1000, ge=0)
    detailed_analysis: bool = Field(False, description="Types and statistics, over all rows.")
    sheets: Annotated[list[str], BeforeValidator(_as_list)] = []
    include_formulas: bool = False
    pages: Annotated[str, BeforeValidator(_as_text), AfterValidator(_pages)] = Field(
        "", max_length=2000, description='As in "1-3,7".'
    )
    max_pages: int = Field(100, ge=0)
    include_metadata: bool = True
    # Accepted for Loom's agents. The result says that they did nothing.
    database: SkipJsonSchema[str] = ""
    table_name: SkipJsonSchema[str] = ""

    def for_job(self) -> dict[str, Any]:
        return self.model_dump(exclude={"database", "table_name"}) | {"pages": _ranges(self.pages)}
