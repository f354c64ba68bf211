"""Lets `python -m oomcast` do what the `oomcast` command does."""

from oomcast.frontend.cli.main import main

main()
