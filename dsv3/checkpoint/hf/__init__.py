"""Hugging Face folders: reading, checking, writing and converting them."""
