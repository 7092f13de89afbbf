"""What a rank does and holds, seen by running the real model on tensors without data.

rehearsal   one rank's training step, forward call or generation, with or without hardware
hollow      the world without hardware: fake ranks, meta tensors (`values`, `routing`)
recorder    notes each GEMM and collective (`sites`, `products`, `weights`); `report` shows them
memory      adds up a `ledger` of allocations in the order of the `schedules`
search      ranks layouts by the `cost` of their layers on one of the `gpus`
"""
