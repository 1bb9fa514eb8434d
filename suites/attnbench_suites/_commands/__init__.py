"""Commands that know about attention. They import torch only when called, for a quick --help."""
