"""DeepSeek's sparse attention: the indexer, and attention over the keys that it chooses."""
