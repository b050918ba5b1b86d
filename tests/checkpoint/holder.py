"""A second process for test_lock.py. It obeys lines such as `write FOLDER STEP`."""

import os
import sys

from flax_extra.checkpoint import CheckpointFileWriter
from tests.checkpoint.samples import sample
from tests.mounts import mounted

NOBODY = 65534


def write(writers, folder, step):
    writers.append(CheckpointFileWriter(folder))
    writers[-1](sample(int(step)))


def write_unprivileged(writers, folder, step):
    """Root writes to a read-only folder all the same."""
    me = os.geteuid()
    os.seteuid(me or NOBODY)
    try:
        write(writers, folder, step)
    finally:
        os.seteuid(me)


def mount(_, folder, kind):
    mounted(folder, kind, host="other").start()


COMMANDS = {"write": write, "write_unprivileged": write_unprivileged, "mount": mount}


def main():
    writers = []
    for line in sys.stdin:
        command, *arguments = line.rstrip("\n").split("\t")
        try:
            COMMANDS[command](writers, *arguments)
            print("ok", flush=True)
        except (OSError, RuntimeError) as error:
            print(f"{type(error).__name__}: {error}", flush=True)
