"""Kept apart from the vendors' table, so that importing it costs nothing."""

# Every variable that gives a provider a key, an address or a model starts with one of these.
VARIABLE_PREFIXES = (
    *("ANTHROPIC_", "AWS_", "AZURE_OPENAI_", "DEEPSEEK_", "GEMINI_", "GOOGLE_API_KEY"),
    *("GOOGLE_GEMINI_", "GROQ_", "HF_TOKEN", "HUGGINGFACE_", "LITELLM_", "LLAMACPP_"),
    *("LOOM_LLM_OPENAI_ENDPOINT", "MISTRAL_", "OLLAMA_", "OPENAI_", "OPENROUTER_", "VLLM_"),
)
