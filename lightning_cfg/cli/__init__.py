"""``ConfigCLI`` and the ``lightning-cfg`` commands."""
