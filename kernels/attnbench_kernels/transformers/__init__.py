"""An attention backend for Hugging Face transformers."""

from ._register import register

__all__ = ["register"]
