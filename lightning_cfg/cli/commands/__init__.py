"""One module per command, each with ``add_arguments(parser)`` and ``run_command(arguments)``."""
