"""Saved adapters: PEFT's folders, the checkpoints of a LoRA run, and merging either."""
