"""Everything that spreads the model over ranks. Start reading at `parallelize`.

layout       the degrees, and which can work; `mesh` groups the ranks that `launch` has joined
parallelize  applies a layout and leaves its `state` on the model; `build` first makes the model
stages       which layers a rank keeps; `pipeline` runs them
tensor       tensor and sequence parallelism; `context` and `experts` are the other two ways to cut
collectives  what those three send, forward and backward, while a `backlog` of gradients is done
pieces       the box of each weight that a rank holds; `shards` lets a module compute with it
forward      `model(tokens)` under any layout
masters      float32 weights and gradients: in `buckets` under ZeRO 0 and 1, else by `zero3`
recompute    redoing layers or steps in backward; `compiled` is `torch.compile` for the layers
fp8          computing in FP8; sending tokens in it (`fp8_dispatch`); holding it (`fp8_weights`)
capacity     refuses what can't fit in memory
"""
