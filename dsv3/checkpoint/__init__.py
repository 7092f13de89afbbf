"""Weights in and out: Hugging Face folders in `hf`, and the checkpoints of a run in `resume`.

`ranks` has all ranks take each step of saving or loading together, and fail together.
"""
