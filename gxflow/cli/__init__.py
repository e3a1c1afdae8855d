"""The `gxflow` command."""
