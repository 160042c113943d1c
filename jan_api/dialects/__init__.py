"""Codecs between each API's wire format and the neutral model. They do no I/O."""
