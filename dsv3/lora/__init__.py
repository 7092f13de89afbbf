"""Low-rank adapters (LoRA), which are attached to a model from outside."""
