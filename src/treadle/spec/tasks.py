"""The keys of the task board."""

from typing import Annotated, Literal

from pydantic import Field

from treadle.spec.fields import ANY_CASE, Count, Spec

Strategy = Literal["backward", "forward", "parallel"]
DEEPEST = 10
_NUMBERED: dict[str, Strategy] = {"2": "forward", "3": "parallel"}


class TaskBoardSpec(Spec):
    enabled: bool = Field(False, description="Gives the tool `task_board`.")
    auto_decompose: bool = Field(
        False, description="When the board has nothing to do, a model plans a long message first."
    )
    max_depth: Count = Field(3, description=f"Levels of tasks and subtasks, at most {DEEPEST}.")
    default_board_id: str = Field(
        "", max_length=100, description="Agents that name one board share it. Default: its name."
    )
    default_strategy: Annotated[
        Literal["0", "1", "2", "3", "backward", "forward", "parallel"], ANY_CASE
    ] = Field("backward", description="How goals are planned. 1 to 3 stand for the three names.")
    context_budget_tokens: Count = Field(500, description="For the board's summary in a turn.")

    @property
    def strategy(self) -> Strategy:
        if self.default_strategy in ("forward", "parallel"):
            return self.default_strategy
        return _NUMBERED.get(self.default_strategy, "backward")
