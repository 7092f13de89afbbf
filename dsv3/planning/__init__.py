"""What a rank does and holds, seen by running the real model on tensors without data.

dry_run     one rank's training step, with or without hardware
fake_world  a fake process group and meta tensors, with known `values` for the `routing`
recorder    notes each GEMM and collective (`sites`, `products`, `weights`); `report` shows them
memory      adds up the `memory_tracker`'s allocations in the order of the `schedules`
cost        times a step: the `meter` traces `profiles`, which play on the `streams` of the `gpus`
search      ranks layouts by that cost; `sizing` says what would fit where none does
"""
