"""Checking another implementation: where it first diverges, and real inputs to try it on."""
