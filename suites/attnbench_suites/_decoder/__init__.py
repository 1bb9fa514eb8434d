"""A small Llama-style decoder, one sequence at a time, with attention as the part that varies."""
