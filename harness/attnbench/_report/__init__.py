"""Records as pages, figures and frames. Every output is a pure function of the records."""
