"""What a call of the model may say of its tokens: their documents, padding and experts.

given        `position_ids`, `attention_mask` and `routed_experts`, checked
mask         keeps each layer's attention within a document
replay       makes a layer's router choose the experts that were given
"""
