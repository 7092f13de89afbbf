"""Size a cluster: for each number of GPUs, the best layout that fits, and the days it would take.

    python examples/size_cluster.py deepseek-v2-lite --gpus 2 8 32 --tokens 1e12

Other flags go to `dsv3 plan`, as `--gpu h200 --seq-len 8192`. Its times are estimates.
"""

import argparse
import json
import subprocess
import sys


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--gpus", type=int, nargs="+", required=True)
    parser.add_argument("--tokens", default="1e12", help="to train on")
    args, more = parser.parse_known_args()

    print(f"{'GPUs':>6}{'peak GiB':>10}{'est. days':>11}  layout")
    answered = False
    for gpus in args.gpus:
        plan = ["plan", "--model", args.model, "--world-size", str(gpus), "--top", "1", "--json"]
        command = [sys.executable, "-m", "dsv3_tools", *plan, "--tokens", args.tokens, *more]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:  # The last line says why, as when nothing fits.
            print(f"{gpus:>6}  {done.stderr.splitlines()[-1]}")
            continue
        best = json.loads(done.stdout)["layouts"][0]
        days = best["estimated_days"]
        print(f"{gpus:>6}{best['peak_bytes'] / 2**30:>10.1f}{days:>11.1f}", "", *best["flags"])
        answered = True
    return 0 if answered else 2


if __name__ == "__main__":
    sys.exit(main())
