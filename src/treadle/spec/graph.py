"""The keys of memory across sessions."""

from treadle.spec.fields import Count, Percent, Share, Spec


class GraphMemorySpec(Spec):
    enabled: bool = True
    enable_extraction: bool = True
    extraction_cadence: Count = 5
    conversation_extraction_cadence: Count = 0
    max_entities_per_extraction: Count = 10
    extraction_timeout_seconds: Count = 30
    extraction_window_messages: Count | None = None
    context_budget_percent: Percent = 20
    max_context_tokens: Count | None = None
    decay_rate: Share = 0.95
    boost_amount: Share = 0.1
    min_salience_threshold: Share = 0.1
    max_recall_candidates: Count = 50
    default_salience: Share = 0.5
