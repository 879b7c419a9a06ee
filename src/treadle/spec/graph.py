"""The keys of memory across sessions."""

from pydantic import Field

from treadle.spec.fields import Count, Percent, Share, Spec


class GraphMemorySpec(Spec):
    enabled: bool = Field(True, description="In an agent, false also overrides the server's block.")
    enable_extraction: bool = Field(
        True, description="The compressor model takes facts from users' messages, after the answer."
    )
    extraction_cadence: Count = Field(
        5, description="Extract sooner, once the unread turns have made so many tool calls."
    )
    conversation_extraction_cadence: Count = Field(
        1, description="Extract after every so many turns of a session."
    )
    max_entities_per_extraction: Count = Field(
        10, description="Further entities, and their relations, are left out."
    )
    extraction_timeout_seconds: Count = Field(30, description="For one call of the extractor.")
    extraction_window_messages: Count = Field(
        20, description="The most messages in one call of the extractor. More take more calls."
    )
    context_budget_percent: Percent = Field(
        20, description="The share of the model's window that one recall may take."
    )
    max_context_tokens: Count | None = Field(None, description="In place of that share.")
    decay_rate: Share = Field(
        0.95, description="What is left of salience after a week without recall. 1 keeps it all."
    )
    boost_amount: Share = Field(0.1, description="What a recall adds to salience, up to 1.")
    min_salience_threshold: Share = Field(
        0.1, description="Fainter memories are kept, but recalled only with a lower min_salience."
    )
    max_recall_candidates: Count = Field(
        50, description="How many memories are weighed for one recall, up to 500."
    )
    default_salience: Share = Field(0.5, description="Of a memory that is given none.")
    include_profile: bool = Field(True, description="Show the agent its user's profile.")
