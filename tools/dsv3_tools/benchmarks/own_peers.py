"""`--peer`: which operation each of the user's functions is, and which suites time it."""

from argparse import Namespace
from typing import TYPE_CHECKING

from dsv3.errors import UsageError, suggestion
from dsv3.files import brief
from dsv3.importing import imported
from dsv3_tools.benchmarks import PEERS

if TYPE_CHECKING:
    from dsv3_tools.benchmarks.cases import Peer

SUITE_OF = {operation: suite for suite, operations in PEERS.items() for operation in operations}


def operations(args: Namespace) -> dict[str, str]:
    """Each peer's operation. Where no suite is named, this chooses those that time the peers."""
    timed = {**PEERS, "gemm": ("grouped_mm_fp8",)} if args.fp8 else dict(PEERS)
    for suite in ("experts", "attention") if args.fp8 else ("attention",) * args.compile:
        del timed[suite]  # There they time whole modules only.
    suites, found = args.suites or ["gemm"] * bool(args.csv), {}
    for peer in args.peer:
        operation, _, name = peer.rpartition("=")
        if not operation and (own := name.rpartition(":")[2]) in SUITE_OF:
            operation = own
        elif not operation and len(suites) == 1 and suites[0] in timed:
            operation = timed[suites[0]][0]
        if not operation:
            raise UsageError(
                f"Say what {brief(name)} computes: name one suite of {', '.join(timed)}, or its "
                f"operation, as in --peer grouped_mm={name}."
            )
        if operation not in SUITE_OF:
            hint = suggestion(operation, SUITE_OF) or f" Use one of {', '.join(SUITE_OF)}."
            raise UsageError(f"--peer has no operation {brief(operation)}.{hint}")
        if not any(operation in timed.get(suite, ()) for suite in suites or [SUITE_OF[operation]]):
            raise UsageError(
                f"This run would not call {name}. The {SUITE_OF[operation]} suite times "
                f"{operation}, without --fp8 and --compile."
            )
        found[name] = operation
    args.suites = args.suites or list(
        dict.fromkeys(SUITE_OF[o] for o in found.values() if not suites)
    )
    return found


def imported_peers(operations: dict[str, str]) -> tuple["Peer", ...]:
    from dsv3_tools.benchmarks.cases import Peer

    peers = tuple(Peer(name, operation, imported(name)) for name, operation in operations.items())
    for name, _, function in peers:
        if isinstance(function, type) or not callable(function):
            raise UsageError(
                f"--peer takes a function, and {name} is none. A class is a --backend."
            )
    return peers
