"""The state of a training run, saved so that any layout can go on from it."""
