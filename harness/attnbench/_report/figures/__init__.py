"""Which figures a record gets, as plain data, and how matplotlib draws them."""
