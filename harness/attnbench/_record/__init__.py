"""Records and their journal on disk."""
