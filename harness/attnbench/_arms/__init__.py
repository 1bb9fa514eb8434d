"""Arms as the parent process sees them: recipes that open, sample and close."""
