"""Anthropic Messages, spoken by clients and by upstreams."""
