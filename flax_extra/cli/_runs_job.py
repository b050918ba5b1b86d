"""What `flax-extra runs` prints and draws."""

import argparse
import json
import sys
from pathlib import Path

from flax_extra._internal.output import printable
from flax_extra.checkpoint import read_runs, runs_as_json, runs_as_text


def print_runs(args: argparse.Namespace) -> None:
    if args.plot is None and (args.by or args.output):
        raise ValueError("--by and --output describe a plot: add --plot METRIC")
    runs = read_runs(args.folders)
    if not runs:
        raise ValueError("none of the folders holds a run that can be read")
    if args.plot is not None:
        path = Path(args.output or "runs.png").expanduser()
        runs.plot(args.plot, by=args.by).savefig(path, dpi=150)
        print(printable(f"Drew {args.plot} in {path}."), file=sys.stderr if args.json else None)
    if args.json:
        print(json.dumps(runs_as_json(runs, diff=args.diff), indent=1, allow_nan=False))
    else:
        print(runs_as_text(runs, diff=args.diff))
