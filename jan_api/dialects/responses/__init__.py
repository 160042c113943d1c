"""OpenAI Responses, spoken by clients only."""
