"""Starts two real processes on loopback, with two emulated devices each."""

import os
import socket
import sys

import jax

from tests.toys import start_python


def run_two(code, *arguments):
    """Returns their exit statuses, and the stdout and stderr of each."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    pair = [start_python(code, port, n, *arguments, n_devices=2) for n in (0, 1)]
    try:
        outputs = [process.communicate(timeout=400) for process in pair]
    finally:
        for process in pair:
            process.kill()
    return [process.returncode for process in pair], outputs


def join(**options):
    """Joins the pair from inside one of its processes, and returns the other arguments."""
    # Gloo's threads write pieces of lines to descriptor 1, so only Python keeps the real stdout.
    sys.stdout = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    port, process, *arguments = sys.argv[1:]
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address,
        num_processes=2,
        process_id=int(process),
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
        **options,
    )
    return arguments
