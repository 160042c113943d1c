"""Three scenarios. scripts/bench runs them at full size, and tests/endurance in short."""
