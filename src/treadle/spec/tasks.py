"""The keys of the task board."""

from typing import Annotated, Literal

from treadle.spec.fields import ANY_CASE, Count, Spec


class TaskBoardSpec(Spec):
    enabled: bool = False
    auto_decompose: bool = False
    max_depth: Count = 3
    default_board_id: str = ""
    default_strategy: Annotated[
        Literal["0", "1", "2", "3", "backward", "forward", "parallel"], ANY_CASE
    ] = "0"
    context_budget_tokens: Count = 500
