"""`python -m cas`, which is the same as the `cas` command."""

from cas.cli.main import main

main()
