"""Losses, one to a file. Each is a callable `(model, batch, key) -> (loss, metrics)`."""
