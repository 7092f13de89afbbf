"""Direct preference optimization (arXiv:2305.18290) of a Hugging Face folder.

    python examples/dpo.py FOLDER PAIRS OUT
    torchrun --nproc-per-node 2 examples/dpo.py FOLDER PAIRS OUT

Each line of PAIRS is {"prompt": ..., "chosen": ..., "rejected": ...}, with the prompt already in
the model's chat template. Under torchrun the ranks share the batch and the experts.
"""

import json
import os
import sys
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from tokenizers import Tokenizer
from torch.nn.utils.rnn import pad_sequence

import dsv3

EPOCHS, PAIRS_A_RANK, BETA, LR = 3, 4, 0.1, 1e-5


def rows_of(pairs: list[dict], tokenizer: Tokenizer) -> tuple[torch.Tensor, torch.Tensor]:
    """A chosen row and then a rejected one for each pair, and which tokens are the answers'."""
    rows, scored = [], []
    for pair in pairs:
        prompt = tokenizer.encode(pair["prompt"], add_special_tokens=False).ids
        for key in "chosen", "rejected":
            answer = tokenizer.encode(pair[key], add_special_tokens=False).ids
            rows.append(torch.tensor(prompt + answer))
            scored.append(torch.arange(len(rows[-1])) >= len(prompt))
    return pad_sequence(rows, batch_first=True), pad_sequence(scored, batch_first=True)


def margins(log_probs: torch.Tensor, reference: torch.Tensor) -> torch.Tensor:
    """How much more the model has come to prefer each chosen answer. Unscored tokens give 0."""
    chosen, rejected = (log_probs - reference).sum(1).view(-1, 2).unbind(1)
    return BETA * (chosen - rejected)


def loss(reference: torch.Tensor, count: int, log_probs: torch.Tensor, part: slice) -> torch.Tensor:
    return -F.logsigmoid(margins(log_probs, reference[part])).sum() / count


def main(folder: str, pairs_file: str, out: str) -> None:
    if Path(out, "config.json").exists():
        sys.exit(f"{out} already holds a model.")
    tokenizer = Tokenizer.from_str(Path(folder, "tokenizer.json").read_text("utf-8"))
    lines = Path(pairs_file).read_text("utf-8-sig").split("\n")
    pairs = [json.loads(line) for line in lines if line.strip()]
    layout = dsv3.Layout(ep=int(os.getenv("WORLD_SIZE", "1")))
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = dsv3.load_pretrained(folder, layout=layout, device=device)
    # A micro-batch is one pair, so that the loss sees both of its rows.
    trainer = dsv3.Trainer(model, lr=LR, bias_update_rate=0, micro_batch_size=2)

    count = PAIRS_A_RANK * trainer.data_ranks
    if len(pairs) < count:
        sys.exit(f"{pairs_file} has {len(pairs)} pairs, and a step takes {count}.")
    steps = [pairs[at : at + count] for at in range(0, len(pairs) - count + 1, count)]
    batches = [rows_of(step[trainer.data_rank :: trainer.data_ranks], tokenizer) for step in steps]
    references = [trainer.log_probs(*batch) for batch in batches]  # So no second model is needed.

    for epoch in range(1, EPOCHS + 1):
        for batch, reference in zip(batches, references, strict=True):
            trainer.forward_backward(*batch, loss_fn=partial(loss, reference, count))
            trainer.step()
        margin = margins(trainer.log_probs(*batches[0]), references[0]).mean()
        if trainer.data_rank == 0:
            print(f"epoch {epoch}  margin of the first batch {margin:.3f}")

    dsv3.save_pretrained(model, out)
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) == 4 else sys.exit(__doc__)
