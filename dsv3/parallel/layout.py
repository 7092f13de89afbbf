"""How the model and the batch are divided among the ranks, and which divisions can work."""

import math
from dataclasses import dataclass, replace
from itertools import accumulate

from dsv3.config import Config
from dsv3.errors import UsageError

# Each schedule, with the stages that it gives a rank unless `split` says otherwise.
SCHEDULES = {"1f1b": 1, "gpipe": 1, "interleaved": 2, "zero-bubble": 2, "dualpipev": 2}
RECOMPUTE = ("none", "selective", "full")
ZERO_STAGES = (0, 1, 3)


@dataclass(frozen=True, kw_only=True)
class Layout:
    """The world size is pp × dp × cp × tp. Experts reuse a stage's ranks, ep × etp at a time."""

    pp: int = 1
    dp: int | None = None  # None takes the ranks that are left.
    cp: int = 1
    tp: int = 1
    ep: int = 1
    etp: int | None = None  # None is `tp` when `ep` is 1, else 1.
    sp: bool = False
    zero: int = 0
    schedule: str = "1f1b"
    recompute: str = "none"
    compile: bool = False
    split: tuple[int, ...] | None = None  # Layers in each stage; None balances their cost.
    overlap: bool = False  # One micro-batch's tokens travel while another computes.
    gpus_per_node: int | None = None  # Consecutive ranks share a node. None is torchrun's.

    def __post_init__(self) -> None:
        for name in ("pp", "dp", "cp", "tp", "ep", "etp", "gpus_per_node"):
            value = getattr(self, name)
            if value is None and name in ("dp", "etp", "gpus_per_node"):
                continue
            if type(value) is not int or value < 1:
                raise UsageError(f"{name} must be a whole number from 1 up, not {value!r}.")
        for name, known in ("zero", ZERO_STAGES), ("schedule", SCHEDULES), ("recompute", RECOMPUTE):
            if getattr(self, name) not in known:
                choices = ", ".join(map(str, known))
                raise UsageError(f"{name} must be one of {choices}, not {getattr(self, name)!r}.")
        if self.split is not None:
            object.__setattr__(self, "split", tuple(self.split))

    @property
    def expert_tp(self) -> int:
        return self.etp or (self.tp if self.ep == 1 else 1)

    @property
    def least_world_size(self) -> int:
        inner = self.cp * self.tp
        return self.pp * (self.dp * inner if self.dp else math.lcm(inner, self.ep * self.expert_tp))

    @property
    def stages(self) -> int:
        return len(self.split) if self.split else self.pp * self._usual_stages_a_rank

    @property
    def _usual_stages_a_rank(self) -> int:
        return SCHEDULES[self.schedule] if self.pp > 1 else 1

    @property
    def sequence_multiple(self) -> int:
        """Each `cp` rank takes two pieces of a sequence, and under `sp` splits them over `tp`."""
        return self.cp * math.lcm(2 if self.cp > 1 else 1, self.tp if self.sp else 1)

    def resolve(self, world_size: int, config: Config) -> "Layout":
        """This layout with `dp` and `etp` filled in, or an error that says why it can't work."""
        others = self.pp * self.cp * self.tp
        dp = self.dp or max(1, world_size // others)
        layout = replace(self, dp=dp, etp=self.expert_tp)
        layout._check_model(config)
        layout._check_stages(config)
        least = replace(self, dp=None).least_world_size
        if dp * others != world_size:
            fix = f"Start {least} ranks or a multiple of that{', without dp' * bool(self.dp)}"
            raise UsageError(
                f"pp={self.pp} × dp={dp} × cp={self.cp} × tp={self.tp} needs {dp * others} ranks, "
                f"but the world size is {world_size}. {fix} (torchrun --nproc-per-node)."
            )
        stage, etp = world_size // self.pp, self.expert_tp
        if stage % (self.ep * etp):
            usable = math.gcd(stage // etp, config.n_routed_experts)
            fix = f"etp {_divisors(stage)}" if stage % etp else f"ep {_divisors(usable)}"
            raise UsageError(
                f"ep={self.ep} × etp={etp} does not divide the {stage} rank(s) of a stage "
                f"(dp × cp × tp). Use {fix}, or start {least} ranks (torchrun --nproc-per-node)."
            )
        return layout

    def _check_model(self, config: Config) -> None:
        for name, degree, size, what in (
            ("tp", self.tp, config.num_attention_heads, "heads"),
            ("ep", self.ep, config.n_routed_experts, "experts"),
            ("etp", self.expert_tp, config.moe_intermediate_size, "columns of an expert"),
        ):
            if size % degree:
                raise UsageError(
                    f"{name}={degree} does not divide {size} {what}; use {_divisors(size)}."
                )

    def _check_stages(self, config: Config) -> None:
        layers, each = config.num_hidden_layers, self._usual_stages_a_rank
        starts = stage_starts(config)
        if self.split is None:
            if self.stages > len(starts):
                groups = f", in {len(starts)} groups that share an indexer" * (len(starts) < layers)
                raise UsageError(
                    f"pp={self.pp} with {self.schedule} makes {self.stages} stages, but the model "
                    f"has {layers} layers{groups}; use pp={max(1, len(starts) // each)} or less."
                )
            return
        count = len(self.split)
        if self.pp > 1 and self.schedule in ("interleaved", "zero-bubble"):
            fits, wanted = count > 0 and count % self.pp == 0, f"a multiple of {self.pp}"
        else:
            fits, wanted = count == self.pp * each, str(self.pp * each)
        if not fits:
            raise UsageError(
                f"split has {count} stages, but pp={self.pp} with {self.schedule} needs {wanted}."
            )
        if sum(self.split) != layers or min(self.split) < 0 or 0 in self.split[1:-1]:
            raise UsageError(
                f"split {','.join(map(str, self.split))} must add up to the model's {layers} "
                "layers, with at least one in each stage but the first and the last."
            )
        if self.split[-1] == 0 and tail_shares(config):
            raise UsageError(
                "split leaves the last stage without a layer, but the prediction modules share the "
                "last layer's indexer. Give that stage the layer."
            )
        if cut := sorted(set(accumulate(self.split)) - {*starts, layers}):
            raise UsageError(
                f"split starts a stage at layer {cut[0]}, which shares an earlier layer's indexer. "
                f"Start each stage at layer {_listed(starts)}."
            )

    def accepts(self, micro_batches: int) -> bool:
        """Whether the schedule can run this many micro-batches."""
        if runs_pairs(self):  # Without a pipeline, an odd one out can run alone.
            micro_batches, odd = divmod(micro_batches, 2)
            if odd and self.pp > 1:
                return False
        if self.pp == 1 or self.schedule == "gpipe":
            return micro_batches >= 1
        if self.schedule in ("1f1b", "dualpipev"):
            return micro_batches >= self.stages
        rounds = micro_batches // self.pp  # torch's looped schedules need them equally long.
        return rounds > 0 and micro_batches % rounds == 0

    def micro_batch_size(self, sequences: int, wanted: int | None = None) -> int:
        """How many of a rank's `sequences` go through at once: `wanted`, or the most possible."""
        sizes = [n for n in _factors(sequences) if self.accepts(sequences // n)]
        needs = [f"pp={self.pp} with {self.schedule}"] * (self.pp > 1)
        needs += ["overlap, which runs them in pairs"] * runs_pairs(self)
        if not sizes:
            least = next(n for n in range(sequences + 1, 2**31) if self.accepts(n))
            raise UsageError(
                f"{sequences} sequence(s) for each data-parallel rank are too few micro-batches "
                f"for {' and '.join(needs)}; use a batch size of "
                f"{least * (self.dp or 1)} ({least} for each)."
            )
        if wanted is not None and wanted not in sizes:
            why = f"leaves {self.schedule} on pp={self.pp} too few micro-batches of"
            if runs_pairs(self):
                why = "leaves overlap too few pairs of micro-batches, or one over, of"
            if wanted < 1 or sequences % wanted:
                why = "does not divide"
            raise UsageError(
                f"A micro-batch size of {wanted} {why} the {sequences} sequences of each "
                f"data-parallel rank; use {_listed(sizes)}."
            )
        return wanted or sizes[-1]


def tokens_travel(layout: Layout) -> bool:
    return layout.ep > 1 or layout.expert_tp not in (1, layout.tp)


def overlaps(layout: Layout) -> bool:
    """Without an all-to-all, `overlap` has nothing to hide, and changes nothing."""
    return layout.overlap and tokens_travel(layout)


def runs_pairs(layout: Layout) -> bool:
    """Whether two forward passes run together, and later their two backward passes.

    DualPipeV has pairs of its own, of a forward and a backward pass. FSDP can't be in both at once.
    """
    own = layout.pp > 1 and layout.schedule == "dualpipev" and layout.zero != 3
    return overlaps(layout) and not own


def micro_batches_together(layout: Layout) -> int:
    """How many a schedule takes as one."""
    return 2 if runs_pairs(layout) else 1


def ranks_together(layout: Layout) -> int:
    """How many of the ranks that swap tokens share a node; all, if a second hop saves nothing."""
    swapping = layout.ep * layout.expert_tp
    near = math.gcd(swapping, layout.gpus_per_node or swapping)
    one_node = layout.least_world_size <= (layout.gpus_per_node or 0)
    return swapping if near == 1 or one_node else near


def stage_starts(config: Config) -> list[int]:
    """The layers at which a pipeline stage can start. No indexer's choice passes between stages."""
    layers = range(config.num_hidden_layers)
    return [layer for layer in layers if not config.index_topk or config.has_indexer(layer)]


def tail_shares(config: Config) -> bool:
    """Whether the prediction modules attend to the keys that the last layer chose."""
    return bool(config.index_topk) and not config.prediction_indexer


def _factors(number: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})


def _divisors(number: int) -> str:
    return _listed(_factors(number))


def _listed(numbers: list[int]) -> str:
    *rest, last = map(str, numbers)
    return f"{', '.join(rest)} or {last}" if rest else last
