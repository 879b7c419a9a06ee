"""tool_search: how a model finds the tools whose schemas it is not shown."""

import json
import math
from collections.abc import Mapping
from typing import Annotated, Literal

from pydantic import Field

from treadle.core.model import ToolSchema
from treadle.core.tasks import in_daemon_thread
from treadle.core.text import shorten
from treadle.core.tool import Output
from treadle.core.words import stems
from treadle.tools.function import tool

_NAME_WEIGHT = 3
_NAMES_SHOWN = 60


def weight_of(schema: ToolSchema) -> int:
    """In tokens, on the high side, without counting."""
    return (len(schema.description.encode()) + len(json.dumps(schema.parameters))) // 3 + 40


class ToolSearch:
    def __init__(self, schemas: Mapping[str, ToolSchema], room: int) -> None:
        """`room` is how many tokens the schemas of found tools may take."""
        self._schemas, self._room = schemas, room

    @tool(read_only=True)
    async def tool_search(
        self,
        query: Annotated[str, Field(max_length=2000)],
        mode: Literal["fast", "balanced", "accurate"] = "balanced",
        capabilities: tuple[str, ...] = (),
        max_results: Annotated[int, Field(ge=1, le=20)] = 5,
        task_context: str = "",
    ) -> Output:
        """Find more tools by keywords. The ones that it names can then be called."""
        wanted = dict.fromkeys(stems(task_context[:2000]), 0.25)
        wanted |= dict.fromkeys(stems(" ".join([query, *capabilities])[:4000]), 1.0)
        ranked = (await in_daemon_thread(lambda: self._ranked(wanted, mode)))[:max_results]
        if not ranked:
            names = ", ".join(sorted(self._schemas)[:_NAMES_SHOWN])
            return Output(f"No tool matches. Some of the {len(self._schemas)} are: {names}")
        lines, offered, room = [], [], self._room
        for schema in ranked:
            lines.append(f"{schema.name}: {shorten(schema.description, 200)}")
            if weight_of(schema) <= room:
                room -= weight_of(schema)
                offered.append(schema.name)
            else:
                lines[-1] += f" Arguments: {json.dumps(schema.parameters)}"
        return Output("\n".join(lines), tuple(offered))

    def _ranked(self, wanted: Mapping[str, float], mode: str) -> list[ToolSchema]:
        hits = {name: _hits(schema, mode) for name, schema in self._schemas.items()}
        scores = dict.fromkeys(hits, 0.0)
        for word, weight in wanted.items():
            having = [name for name in hits if word in hits[name]]
            for name in having:
                scores[name] += weight * hits[name][word] * math.log(1 + len(hits) / len(having))
        best = sorted((name for name in scores if scores[name]), key=lambda n: (-scores[n], n))
        return [self._schemas[name] for name in best]


def _hits(schema: ToolSchema, mode: str) -> dict[str, int]:
    text = "" if mode == "fast" else schema.description
    if mode == "accurate":
        text += " " + json.dumps(schema.parameters, ensure_ascii=False)
    return dict.fromkeys(stems(text), 1) | dict.fromkeys(stems(schema.name), _NAME_WEIGHT)
