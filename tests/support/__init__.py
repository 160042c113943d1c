"""What the tests share: a scripted upstream, gateways to start, and real programs and models."""
