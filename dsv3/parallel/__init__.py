"""Everything that spreads the model over ranks. Start reading at `parallelize`.

layout, mesh       the degrees of parallelism, and the groups of ranks that `launch` has joined
parallelize        applies a layout, and leaves its `state` on the model; `build` also makes it
tensor/            tensor and sequence parallelism: the plans, and their `ParallelStyle`s
pipeline/          pipeline parallelism: which layers a rank keeps, and torch's schedules
context, expert    context and expert parallelism
fsdp               ZeRO-3. ZeRO 0 and 1 are in `dsv3.optim`
collectives        differentiable collectives, which hide the `weight_grad_store`'s work
shards             which part of each weight a rank holds; `local_weights` computes with it
forward            the context of `model(tokens)` under any layout
user_modules       first values for users' modules, and the places where they are refused
recompute          activation checkpointing; `compiled` is `torch.compile` for the layers
capacity           refuses what can't fit in memory
"""
