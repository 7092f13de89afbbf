"""What a call of the model may say of its tokens: their documents, padding and experts.

given        `position_ids`, `attention_mask` and `routed_experts`, checked
mask         keeps each layer's attention within a document
selection    the same for sparse attention, which also keeps to the keys that an indexer chooses
replay       makes a layer's router choose the experts that were given
"""
