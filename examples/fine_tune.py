"""Fine-tune a Hugging Face folder on a text file, in a loop of your own.

    python examples/fine_tune.py FOLDER TEXT_FILE OUT
    torchrun --nproc-per-node 2 examples/fine_tune.py FOLDER TEXT_FILE OUT

Under torchrun the ranks share the batch and the experts. It needs the `hub` extra.
"""

import os
import sys
from pathlib import Path

import torch
from tokenizers import Tokenizer

import dsv3

STEPS, SEQUENCES_A_RANK, SEQ_LEN = 10, 4, 32


def main(folder: str, text_file: str, out: str) -> None:
    if Path(out, "config.json").exists():
        sys.exit(f"{out} already holds a model.")
    tokenizer = Tokenizer.from_str(Path(folder, "tokenizer.json").read_text("utf-8"))
    ids = torch.tensor(tokenizer.encode(Path(text_file).read_text("utf-8-sig")).ids)
    if len(ids) <= SEQ_LEN:
        sys.exit(f"{text_file} has {len(ids)} tokens, and a sequence takes {SEQ_LEN + 1}.")
    rows = ids.unfold(0, SEQ_LEN + 1, SEQ_LEN)

    layout = dsv3.Layout(ep=int(os.getenv("WORLD_SIZE", "1")))
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = dsv3.load_pretrained(folder, layout=layout, device=device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)
    trainer = dsv3.Trainer(model, optimizer)  # The losses, the reductions and the routing bias.
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)

    draws = torch.Generator().manual_seed(trainer.data_rank)
    for step in range(1, STEPS + 1):
        batch = rows[torch.randint(len(rows), (SEQUENCES_A_RANK,), generator=draws)]
        loss = trainer.forward_backward(batch)["loss"]
        stats = trainer.step()
        schedule.step()
        if trainer.data_rank == 0:
            print(f"step {step}  loss {loss:.3f}  gradient norm {stats['grad_norm']:.2f}")

    dsv3.save_pretrained(model, out)  # On every rank. The tokenizer comes along.
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) == 4 else sys.exit(__doc__)
