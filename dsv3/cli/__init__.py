"""The command line, and the commands that run under torchrun.

A command is a module with a one-line docstring, `add_arguments(parser)` and `run(args)`. It imports
torch only inside `run`, so that `--help` and mistakes in the flags are answered at once.
"""
