"""Everything that spreads the model over ranks. Start reading at `parallelize.py`."""
