"""The `team` part: how long people wait when they share two boxes."""
