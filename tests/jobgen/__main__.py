"""Writes one simulated job's traces, and prints the right answer."""

import argparse
import json
import math
from pathlib import Path

from jobgen import FAULTS, Layout, Spec, generate

parser = argparse.ArgumentParser(prog="python -m jobgen", description=__doc__)
parser.add_argument("--ranks", type=int, default=16)
parser.add_argument("--records", type=int, default=2000, help="in each rank's ring")
parser.add_argument("--fault", action="append", choices=sorted(FAULTS), default=[], help="may be given twice")
parser.add_argument("--device", choices=("cpu", "cuda"), default="cuda")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--out", type=Path, required=True)
args = parser.parse_args()

tp = math.gcd(args.ranks, 8 if args.ranks >= 64 else 4)
pp = math.gcd(args.ranks // tp, 4 if args.ranks >= 128 else 1)
dp = args.ranks // (tp * pp)
layout = Layout(tp, dp, pp, ep=math.gcd(dp, 4))
answer = generate(Spec(layout, tuple(args.fault), args.seed, args.records, cuda=args.device == "cuda"), args.out)
print(json.dumps({"kinds": sorted(answer.kinds), "culprits": sorted(answer.culprits)}))
