"""Generating tokens: the latent cache, sampling, drafting, and text in and out."""
