"""The generic training loop, for any Equinox model. It knows nothing of flows."""
