"""Weights in and out: Hugging Face folders, and the table of their tensor names."""
