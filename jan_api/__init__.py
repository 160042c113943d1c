"""One small gateway that lets every AI client use every model on a laptop or a LAN."""

__version__ = "0.1.0"
