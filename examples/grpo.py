"""Group relative policy optimization (arXiv:2402.03300) of a Hugging Face folder.

    python examples/grpo.py FOLDER PROMPTS OUT
    torchrun --nproc-per-node 2 examples/grpo.py FOLDER PROMPTS OUT

PROMPTS has a prompt on each line. Replace `reward` with your own: this one likes lower-case words.
Training replays the routing of sampling, so both use the same experts. There is no KL penalty.
"""

import os
import sys
from functools import partial
from pathlib import Path

import torch
from tokenizers import Tokenizer
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import dsv3

STEPS, PROMPTS_A_RANK, GROUP, NEW_TOKENS, UPDATES, CLIP, LR = 20, 2, 8, 8, 2, 0.2, 3e-4


def reward(answer: str) -> float:
    return sum("a" <= character <= "z" for character in answer) / max(len(answer), 1)


def loss(old: Tensor, advantages: Tensor, weights: Tensor, new: Tensor, part: slice) -> Tensor:
    """The clipped objective of the micro-batch `part`. `new` and `old` are log-probabilities."""
    ratio, advantage = (new - old[part]).exp(), advantages[part, None]
    gain = torch.minimum(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)
    return -(gain * weights[part]).sum()


def main(folder: str, prompts_file: str, out: str) -> None:
    if Path(out, "config.json").exists():
        sys.exit(f"{out} already holds a model.")
    tokenizer = Tokenizer.from_str(Path(folder, "tokenizer.json").read_text("utf-8"))
    lines = Path(prompts_file).read_text("utf-8-sig").split("\n")
    pool = [tokenizer.encode(line).ids for line in lines if line.strip()]
    if not pool:
        sys.exit(f"{prompts_file} has no prompts.")
    layout = dsv3.Layout(ep=int(os.getenv("WORLD_SIZE", "1")))
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = dsv3.load_pretrained(folder, layout=layout, device=device)
    trainer = dsv3.Trainer(model, lr=LR, bias_update_rate=0, micro_batch_size=GROUP)
    torch.manual_seed(trainer.data_rank)

    for step in range(1, STEPS + 1):
        picks = torch.randint(len(pool), (PROMPTS_A_RANK,)).repeat_interleave(GROUP)
        prompts = [pool[pick] for pick in picks]
        with dsv3.record_routing(model) as seen:
            sampled = dsv3.generate(model, prompts, NEW_TOKENS, temperature=1.0)
        pairs = list(zip(prompts, sampled, strict=True))
        rewards = torch.tensor([reward(tokenizer.decode(r[len(p) :].tolist())) for p, r in pairs])
        groups = rewards.view(-1, GROUP).to(device)
        advantages = (groups - groups.mean(1, keepdim=True)) / (groups.std(1, keepdim=True) + 1e-6)

        rows = pad_sequence(sampled, batch_first=True)
        answers = [torch.arange(len(r), device=device) >= len(p) for p, r in pairs]
        scored = pad_sequence(answers, batch_first=True)
        # The mean over each answer's tokens, and then over the answers of all ranks.
        weights = scored[:, 1:] / scored.sum(1, keepdim=True) / (len(rows) * trainer.data_ranks)
        old = trainer.log_probs(rows, scored, routed_experts=seen.routed_experts)
        own = partial(loss, old, advantages.flatten(), weights)
        for _ in range(UPDATES):
            trainer.forward_backward(rows, scored, routed_experts=seen.routed_experts, loss_fn=own)
            trainer.step()
        if trainer.data_rank == 0:
            print(f"step {step}  reward {rewards.mean():.3f}")

    dsv3.save_pretrained(model, out)
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) == 4 else sys.exit(__doc__)
