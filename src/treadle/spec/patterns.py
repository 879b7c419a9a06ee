"""The keys that say how an agent's patterns are chosen."""

from pydantic import Field

from treadle.spec.fields import Count, Share, Spec


class PatternsSpec(Spec):
    enabled: bool = Field(True, description="Without this block, an agent has no patterns.")
    min_confidence: Share = Field(0.75, description="How well a pattern must fit to be shown.")
    max_patterns_per_turn: Count = Field(1, description="Shown unasked, after one message.")
    enable_tracking: bool = Field(True, description="Count each pattern's uses and successes.")
    use_llm_classifier: bool = Field(False, description="`classifier_llm` says how well they fit.")
