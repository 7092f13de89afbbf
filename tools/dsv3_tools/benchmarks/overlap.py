"""A step's time on CPU ranks when the experts' all-to-alls, in all, take as long as the compute.

    torchrun --nproc-per-node 2 -m dsv3_tools.benchmarks.overlap [RANKS_A_NODE]

Each message of tokens is delayed by the same time, and one delay starts when the last has ended.
"""

import statistics
import sys
import time
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor

from dsv3 import Config, DeepseekV3, Layout, Trainer, parallelize
from dsv3.parallel.collectives import AllToAll
from dsv3.parallel.launch import world_size

MODEL = Config(
    hidden_size=512,
    moe_intermediate_size=128,
    num_hidden_layers=4,
    first_k_dense_replace=0,
    num_nextn_predict_layers=0,
    num_attention_heads=8,
    q_lora_rank=192,
    kv_lora_rank=64,
    n_routed_experts=16,
    num_experts_per_tok=8,
    n_group=4,
    topk_group=4,
)
SEQUENCES, LENGTH, REPEATS = 4, 256, 3


class Link:
    def __init__(self) -> None:
        self.delay, self.free_at, self.messages = 0.0, 0.0, 0
        self.arrivals: dict[int, float] = {}

    def seconds(self, trainer: Trainer, tokens: Tensor, delay: float) -> float:
        self.delay, self.messages = delay, 0
        launch, settle = AllToAll.launch, AllToAll.settle

        def delayed_launch(step: AllToAll, x: Tensor) -> Tensor:
            travelling = launch(step, x)
            if x.shape[-1] == MODEL.hidden_size:
                self.messages += 1
                self.free_at = max(self.free_at, time.perf_counter()) + self.delay
                self.arrivals[id(travelling)] = self.free_at
            return travelling

        def delayed_settle(step: AllToAll, x: Tensor) -> Tensor:
            time.sleep(max(self.arrivals.pop(id(x), 0) - time.perf_counter(), 0))
            return settle(step, x)

        with patch.multiple(AllToAll, launch=delayed_launch, settle=delayed_settle):
            dist.barrier()
            began = time.perf_counter()
            trainer.forward_backward(tokens)
            trainer.step()
        taken = torch.tensor(time.perf_counter() - began)
        dist.all_reduce(taken, dist.ReduceOp.MAX)
        return taken.item()


def main(per_node: int | None = None) -> None:
    torch.set_num_threads(1)
    trainers, link = [], Link()
    for overlap in False, True:
        layout = Layout(ep=world_size(), overlap=overlap, gpus_per_node=per_node)
        model = parallelize(DeepseekV3(MODEL, "torch", seed=0), layout, device="cpu")
        trainers.append(Trainer(model, micro_batch_size=1, lr=0.0, bias_update_rate=0.0))
    torch.manual_seed(dist.get_rank())
    tokens = torch.randint(MODEL.vocab_size, (SEQUENCES, LENGTH + 1))
    for trainer in trainers:
        link.seconds(trainer, tokens, 0)
    rounds = []
    for _ in range(REPEATS):  # In turn, so that all four meet the same load on the machine.
        plain = link.seconds(trainers[0], tokens, 0)
        delay = plain / link.messages
        cases = (trainers[0], delay), (trainers[1], 0), (trainers[1], delay)
        rounds.append([plain, *(link.seconds(t, tokens, d) / plain for t, d in cases)])
    plain, delayed, overlapped, both = map(statistics.median, zip(*rounds, strict=True))
    if dist.get_rank() == 0:
        print(f"A step takes {plain:.2f} s, and {overlapped:.2f}× that with --overlap.")
        print(f"With the delays it takes {delayed:.2f}×, and {both:.2f}× with --overlap.")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
