"""Which experts the tokens choose, where no router can say: evenly, or by given counts."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from dsv3.config import Config
from dsv3.errors import UsageError
from dsv3.files import brief, file_error, read_json
from dsv3.parallel.dispatch import counts_of, ranks_of
from dsv3.parallel.layout import Layout, ranks_together


def read_counts(path: Path, config: Config, tokens: int) -> tuple[int, ...]:
    """How many of a micro-batch's `tokens` chose each expert."""
    counts, experts, chosen = read_json(path), config.n_routed_experts, config.num_experts_per_tok
    if not isinstance(counts, list):
        raise file_error(path, f"it must be a list of tokens per expert, not {brief(counts)}.")
    if len(counts) != experts:
        raise file_error(path, f"it has {len(counts)} counts, but the model {experts} experts.")
    for expert, count in enumerate(counts):
        if type(count) not in (int, float) or not (0 <= count < 2**63 and count % 1 == 0):
            raise file_error(path, f"expert {expert} has {brief(count)}, not a count from 0 up.")
    if (total := int(sum(counts))) != tokens * chosen:
        fix = (
            f"They suit a micro-batch of {total // chosen} tokens: set --seq-len and --batch-size."
        )
        raise file_error(
            path,
            f"the counts add up to {total}, but a micro-batch of {tokens} tokens makes "
            f"{tokens * chosen} choices. {fix if total and not total % chosen else ''}".strip(),
        )
    if max(counts) > tokens:
        raise file_error(
            path,
            f"expert {counts.index(max(counts))} has {max(counts)} of only {tokens} tokens, "
            "and a token chooses an expert once at most.",
        )
    return tuple(map(int, counts))


def skewed_counts(config: Config, ep: int, tokens: int, skew: float) -> tuple[int, ...]:
    """The experts of the first `ep` rank get `skew` times their share; the others, the rest."""
    experts, chosen = config.n_routed_experts, config.num_experts_per_tok
    held = experts // ep
    if skew > (most := min(held, chosen) * ep / chosen):
        raise UsageError(
            f"With ep={ep}, a rank can get {most:g} times its share at most, not {skew:g} times."
        )
    hot = round(skew * tokens * chosen / ep)
    return (*_spread(hot, held), *_spread(tokens * chosen - hot, experts - held))


def choices(
    config: Config, tokens: int, counts: Sequence[int] | None, parts: int, nodes: int = 1
) -> Tensor:
    """A micro-batch's experts, int64 [T, K], dealt out so that its `parts` are alike."""
    chosen, sets = config.num_experts_per_tok, 1
    if counts is None:
        # Each token is spread over as many ranks as the limit on groups lets it reach.
        if config.topk_method != "greedy" and config.n_group % config.topk_group == 0:
            sets = config.n_group // config.topk_group
            sets = 1 if tokens % sets else sets
        counts = _spread(tokens * chosen // sets, config.n_routed_experts // sets) * sets
    pairs = torch.repeat_interleave(torch.tensor(counts, device="cpu"))
    # Filled column by column, an expert meets no token twice.
    ids = pairs.view(sets, chosen, -1).mT.flatten(0, 1)
    if sets > 1 and nodes > 1:  # As real choices do, a set's groups reach many of the nodes.
        size = config.n_routed_experts // config.n_group
        group, each = ids // size, config.topk_group
        ids = (group % each * sets + group // each) * size + ids % size
    return torch.cat([ids[part::parts] for part in range(parts)])


class Routes:
    """What `rank` sees when each data-parallel rank's micro-batch makes the same choices."""

    def __init__(
        self, config: Config, layout: Layout, rank: int, tokens: int, counts: Sequence[int] | None
    ) -> None:
        parts, swapping = layout.cp * layout.tp, layout.ep * layout.expert_tp
        ids = choices(config, tokens, counts, parts, swapping // ranks_together(layout))
        shares = [ids[tokens * n // parts : tokens * (n + 1) // parts] for n in range(parts)]
        first = rank % parts - rank % layout.tp
        whole = torch.cat(shares[first : first + layout.tp])
        self.routed = shares[rank % parts] if layout.sp else whole  # By this rank's routers.
        self.received, self.arrivals = whole, list[Tensor]()  # By its experts; and as counts.
        if layout.ep == 1 and layout.expert_tp == layout.tp:
            return
        held = config.n_routed_experts // layout.ep
        start = rank % swapping // layout.expert_tp * held
        ours = [(share - start).where(share // held == start // held, -1) for share in shares]
        ours = [share[(share >= 0).any(1)] for share in ours]
        near, (first, own) = ranks_together(layout), (rank - rank % swapping, rank % swapping)
        # The part of the micro-batch that each peer has, by its node and its place there.
        peers = (first + torch.arange(swapping, device="cpu")).view(-1, near) % parts
        self.received = torch.cat([ours[part] for part in peers.T.flatten().tolist()])
        nodes, etp = swapping // near, layout.expert_tp
        tables = torch.stack([counts_of(ranks_of(x, held, etp), nodes, swapping) for x in shares])
        if nodes == 1:
            self.arrivals = [tables[peers[0], own]]
        else:
            node, place = divmod(own, near)
            to_node = tables[peers, node]
            self.arrivals = [to_node[:, place], to_node[..., 2 * place : 2 * place + 2].sum(0)]


def _spread(total: int, places: int) -> list[int]:
    return [total * (n + 1) // places - total * n // places for n in range(places)]
