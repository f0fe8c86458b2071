"""The sub-commands. Each has `add_arguments(parser)` and `run(arguments)`, which gives a status."""
