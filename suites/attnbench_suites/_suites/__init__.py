"""A file per question."""
