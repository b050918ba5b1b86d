"""The requests that draw and read a Visdom window.

Visdom's own client has no time-out and prints pages when the server is down, so it is not used.
"""

import contextlib
import html
import http.client
import json
import math
import urllib.parse
from typing import Any

from flax_extra.report._curves import Line

_DEFAULT_PORT = 8097
_MAX_REPLY_BYTES = 2**26


class VisdomClient:
    """One environment of a Visdom server. A failed request raises `OSError`."""

    def __init__(self, server: str, env: str, timeout: float) -> None:
        if not isinstance(env, str) or not env.strip():
            raise ValueError(f"env must be a name such as 'main', but got {env!r}")
        if not 0 < timeout < math.inf:
            raise ValueError(f"timeout must be a positive number of seconds, but got {timeout!r}")
        self._url = _parse(server)
        self.env = env
        self.timeout = timeout

    @property
    def address(self) -> str:
        """The server's URL."""
        return self._url.geturl()

    def draw(self, metric: str, lines: list[Line]) -> None:
        """Replaces the metric's window.

        Unlike an append, this can be repeated safely, refills a server that was restarted, and
        spares the server from comparing the old window with the new.
        """
        layout = {"showlegend": True, "xaxis": {"title": {"text": "step"}}, "uirevision": "keep"}
        window = {"data": [_plotly_trace(line) for line in lines], "layout": layout}
        self._post("events", metric, {**window, "opts": {"title": metric}})

    def read(self, metric: str) -> list[Line]:
        """Returns the lines in the metric's window: none if it is absent, or holds no curves."""
        # Only Visdom's own "false" means that there is nothing to continue. An error status or
        # another page may come from a proxy, while the server behind it still has the curves.
        if self._ask("win_exists", metric) is False:
            return []
        window = self._ask("win_data", metric)
        if not isinstance(window, dict) or "content" not in window:
            raise OSError("the reply is not a Visdom window")
        try:
            return [_line_of(trace) for trace in window["content"]["data"]]
        except (KeyError, TypeError, ValueError, OverflowError):
            return []

    def _ask(self, route: str, metric: str) -> object:
        try:
            return json.loads(self._post(route, metric, {}))
        except (ValueError, RecursionError):
            raise OSError("the reply is not JSON") from None

    def _post(self, route: str, metric: str, fields: dict[str, object]) -> bytes:
        body = json.dumps({"eid": self.env, "win": urllib.parse.quote(metric, safe=""), **fields})
        try:
            with contextlib.closing(self._connect()) as connection:
                connection.request("POST", f"{self._url.path.rstrip('/')}/{route}", body.encode())
                with connection.getresponse() as response:
                    if response.status != http.HTTPStatus.OK:
                        raise OSError(f"HTTP status {response.status}")
                    return response.read(_MAX_REPLY_BYTES)
        except (http.client.HTTPException, UnicodeError) as error:
            raise OSError(type(error).__name__) from error

    def _connect(self) -> http.client.HTTPConnection:
        if self._url.scheme == "https":
            return http.client.HTTPSConnection(self._url.netloc, timeout=self.timeout)
        return http.client.HTTPConnection(self._url.netloc, timeout=self.timeout)


def _parse(server: str) -> urllib.parse.SplitResult:
    if "@" in str(server):
        raise ValueError("server holds a user name, but logging in is not supported: leave it out")
    with contextlib.suppress(TypeError, ValueError):
        url = urllib.parse.urlsplit(server if "://" in server else f"http://{server}")
        if url.scheme in ("http", "https") and url.hostname and url.port != 0:
            is_bare_host = "://" not in server and url.port is None
            return url._replace(netloc=f"{url.netloc}:{_DEFAULT_PORT}") if is_bare_host else url
    raise ValueError(f"server must be a URL such as 'http://localhost:8097', but got {server!r}")


def _plotly_trace(line: Line) -> dict[str, object]:
    return {
        # Plotly reads tags in a name as HTML, and dollar signs as TeX.
        "name": html.escape(line.name, quote=False).replace("$", "&#36;"),
        "x": line.steps,
        "y": [value if math.isfinite(value) else None for value in line.values],
        "type": "scatter",
        "mode": "lines+markers" if line.has_lone_points else "lines",
    }


def _line_of(trace: dict[str, Any]) -> Line:
    points = sorted(zip(map(int, trace["x"]), trace["y"], strict=True))
    values = [math.nan if value is None else float(value) for _, value in points]
    return Line(html.unescape(trace["name"]), [step for step, _ in points], values)
