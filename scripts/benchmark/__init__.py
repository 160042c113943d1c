"""The code behind scripts/bench. docs/performance.md describes the method."""
