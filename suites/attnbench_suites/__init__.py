"""The built-in suites and commands. Only `attnbench_suites.checks` is public."""
