"""Master weights, their gradients, and the optimizer that updates them.

master, masters    float32 master weights and their gradients, under each ZeRO stage
buckets            the flat buffers of ZeRO 0 and 1
clipping           one gradient norm over all ranks
adamw              the default optimizer
probing            what an optimizer needs of its tensors, found by trying a copy of it
stepping           any optimizer, pointed at the masters and stepped as on one rank
gathering          whole operands for an optimizer that is not elementwise
state_dict         all of that for `torch.distributed.checkpoint`
"""
