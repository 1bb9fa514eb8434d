"""`attnbench verify`: a conformance matrix for a paged attention kernel."""
