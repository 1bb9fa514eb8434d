"""`python -m attnbench`."""

from attnbench._cli.main import main

main()
