"""`flax-extra runs`: its options. The work is in `_runs_job`, so that --help needs no JAX."""

import argparse


def add_runs_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folders",
        nargs="+",
        metavar="FOLDER",
        help="a checkpoint writer's output_dir, or a glob such as 'runs/*'; "
        "a single run is shown with its starts and its history",
    )
    parser.add_argument(
        "--diff",
        action="store_true",
        help="show only the settings, commits, devices and versions that differ between the runs, "
        "or between the starts of a single run",
    )
    parser.add_argument("--json", action="store_true", help="print a JSON list, not a table")
    parser.add_argument("--plot", metavar="METRIC", help="draw a metric, such as eval/loss")
    parser.add_argument(
        "--by",
        action="append",
        metavar="SETTING",
        help="draw the mean and spread of the runs that share this setting; can be repeated",
    )
    parser.add_argument("--output", metavar="FILE", help="where to draw it (default: runs.png)")


def run_runs(args: argparse.Namespace) -> None:
    from flax_extra.cli import _runs_job

    _runs_job.print_runs(args)
