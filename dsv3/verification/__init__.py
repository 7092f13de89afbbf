"""Proving a layout: the same steps under it and on one eager rank, compared."""
