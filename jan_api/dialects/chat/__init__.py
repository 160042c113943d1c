"""OpenAI Chat Completions, spoken by clients and by upstreams."""
