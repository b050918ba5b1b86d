"""A real Visdom server on loopback, which makes no outside request."""

import contextlib
import http.client
import json
import signal
import socket
import subprocess
import sys
import time

# `python -m visdom.server` would first download the page's scripts.
_START = "from visdom.server.run_server import main; main()"


def eventually(condition, seconds=60):
    """Polls until `condition()` is true."""
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError("the condition never came true")
        time.sleep(0.05)


class VisdomServer:
    """Keeps one port through any number of starts and kills."""

    def __init__(self, folder):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        self._folder = folder
        self._process = None

    def start(self):
        options = ["-port", str(self.port), "-bind_local", "-env_path", str(self._folder)]
        self._process = subprocess.Popen(
            [sys.executable, "-c", _START, *options],
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        eventually(self._answers)

    def freeze(self):
        self._process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self._process.send_signal(signal.SIGCONT)

    def kill(self):
        if self._process is not None:
            self._process.kill()
            self._process.wait()

    def windows(self, env):
        """The environment's windows, by title."""
        status, body = self._post("/win_data", {"eid": env, "win": None})
        windows = json.loads(body) if status == 200 and body.startswith(b"{") else {}
        return {window["title"]: window for window in windows.values()}

    def lines(self, env, title):
        """A window's curves, as `{name: {step: value}}`."""
        traces = self.windows(env).get(title, {}).get("content", {}).get("data", [])
        return {trace["name"]: dict(zip(trace["x"], trace["y"], strict=True)) for trace in traces}

    def _answers(self):
        if self._process.poll() is not None:
            raise RuntimeError(f"Visdom ended with status {self._process.returncode}")
        with contextlib.suppress(OSError):
            return self._post("/win_exists", {"eid": "main", "win": "any"})[0] == 200
        return False

    def _post(self, route, fields):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=30)
        with contextlib.closing(connection):
            connection.request("POST", route, json.dumps(fields))
            response = connection.getresponse()
            return response.status, response.read()
