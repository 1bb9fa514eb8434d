"""A record in words and tables, for the terminal and for markdown."""
