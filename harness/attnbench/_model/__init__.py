"""The vocabulary: one type per word, with no behaviour that touches the outside."""
