"""Master weights, their gradients, and the optimizer that updates them.

master, masters    float32 master weights and their gradients, under each ZeRO stage
buckets            the flat buffers of ZeRO 0 and 1
clipping           one gradient norm over all ranks
choice             an optimizer by name, or a user's own, with the masters that it needs
adamw              the default optimizer
muon               Muon for the matrices, and AdamW for the rest
assignment         which one rank works on each whole matrix
exchange           bringing a matrix's shards to that rank, and the result back
qk_clip            scaling down the heads whose attention logits are too large
probing            what an optimizer needs of its tensors, found by trying a copy of it
stepping           any optimizer, pointed at the masters and stepped as on one rank
gathering          whole operands for an optimizer that is not elementwise
state_dict         all of that for `torch.distributed.checkpoint`
"""
