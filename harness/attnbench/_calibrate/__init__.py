"""`attnbench calibrate`: how often the rule errs on this machine."""
