"""Edits that make a prompt acceptable to the upstream that will read it. They do no I/O."""
