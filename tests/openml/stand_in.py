"""A stand-in for the OpenML server on loopback, and the real client pointed at it."""

import contextlib
import email
import email.policy
import gzip
import hashlib
import http.server
import os
import re
import threading
import urllib.parse
from pathlib import Path
from unittest import mock

_API = "/api/v1/xml"


def _xml(tag, content):
    return f'<oml:{tag} xmlns:oml="http://openml.org/openml">{content}</oml:{tag}>'


def _tags(**values):
    return "".join(f"<oml:{tag}>{value}</oml:{tag}>" for tag, value in values.items())


def _text(tag, xml):
    return re.search(f"<oml:{tag}>(.*?)</oml:{tag}>", xml)[1]


_REFUSAL = _xml("error", _tags(code=100, message="refused"))


class StandIn(http.server.HTTPServer):
    """Serves the tasks added to it, and keeps the flows and runs that it is sent."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.pages = {}
        self.posts = []
        self.flows = []
        self.runs = []

    def add_task(self, files):
        """Serves a task's five files, given by name, and returns the task's id."""
        task_id, data_id = (_text(tag, files["task.xml"]) for tag in ("task_id", "data_set_id"))
        for path, name in {
            f"{_API}/task/{task_id}": "task.xml",
            f"{_API}/data/{data_id}": "description.xml",
            f"{_API}/data/features/{data_id}": "features.xml",
            f"/{task_id}/dataset.arff": "dataset.arff",
            f"/{task_id}/datasplits.arff": "datasplits.arff",
        }.items():
            self.pages[path] = files[name].replace("{SERVER}", f"{self.url}/{task_id}")
        return int(task_id)

    def receive(self, route, fields):
        self.posts.append(route)
        if route == "flow/exists":
            return self._flow_exists(fields["name"], fields["external_version"])
        if route == "setup/exists":
            return _xml("setup_exists", _tags(exists="false", id=-1))
        if not fields.get("api_key"):
            return None
        if route == "flow":
            return self._add_flow(fields["description"])
        self.runs.append(fields)
        return _xml("upload_run", _tags(run_id=len(self.runs)))

    def _flow_exists(self, name, version):
        known = [(_text("name", flow), _text("external_version", flow)) for flow in self.flows]
        flow_id = known.index((name, version)) + 1 if (name, version) in known else -1
        return _xml("flow_exists", _tags(exists=flow_id > 0, id=flow_id))

    def _add_flow(self, flow):
        self.flows.append(flow)
        added = _tags(id=len(self.flows), uploader=1, version=1, upload_date="2020-01-01T00:00:00")
        echo = flow.replace("<oml:name>", f"{added}<oml:name>", 1)
        self.pages[f"{_API}/flow/{len(self.flows)}"] = echo
        return _xml("upload_flow", _tags(id=len(self.flows)))


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self._answer(self.server.pages.get(urllib.parse.urlsplit(self.path).path))

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        fields = _form(self.headers["Content-Type"], body)
        self._answer(self.server.receive(self.path.removeprefix(_API).strip("/"), fields))

    def log_message(self, *arguments):
        """Keeps the requests out of the output."""

    def _answer(self, text):
        body = gzip.compress((text or _REFUSAL).encode(), compresslevel=1)
        self.send_response(200 if text else 412)
        self.send_header("Content-Type", "text/xml; charset=utf-8")
        self.send_header("Content-Encoding", "gzip")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


def _form(content_type, body):
    if not content_type.startswith("multipart/"):
        return dict(urllib.parse.parse_qsl(body.decode()))
    header = f"Content-Type: {content_type}\r\n\r\n".encode()
    parts = email.message_from_bytes(header + body, policy=email.policy.HTTP).iter_parts()
    return {
        part.get_param("name", header="content-disposition"): part.get_payload(decode=True).decode()
        for part in parts
    }


@contextlib.contextmanager
def serving(folder):
    """Yields a running stand-in. The client talks to it alone, and keeps its files in `folder`."""
    environment = {
        "OPENML_CACHE_DIR": str(Path(folder, "cache")),
        "XDG_CONFIG_HOME": str(Path(folder, "config")),
        "OPENML_SKIP_PARQUET": "true",
        "no_proxy": "127.0.0.1",
    }
    with mock.patch.dict(os.environ, environment), StandIn() as server:
        import openml  # It reads the environment when it is imported.

        openml.config.server = server.url + _API
        openml.config.apikey = ""
        openml.config.set_root_cache_directory(environment["OPENML_CACHE_DIR"])
        openml.config.set_retry_policy("human", 1)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def read_task(folder):
    """Returns the files of a task that was saved from the real server."""
    return {path.name: path.read_bytes().decode() for path in Path(folder).iterdir()}


def make_task(task_id, columns, rows, n_folds=2, n_repeats=1):
    """Returns a task's files. A column is a list of labels or `None`; the last is the target."""
    *_, target = columns
    dataset = _dataset(columns, rows)
    is_regression = columns[target] is None
    source = _tags(data_set=_tags(data_set_id=task_id, target_feature=target))
    sizes = "".join(
        f'<oml:parameter name="number_{name}">{count}</oml:parameter>'
        for name, count in {"repeats": n_repeats, "folds": n_folds}.items()
    )
    procedure = _tags(id=1, type="crossvalidation", data_splits_url="{SERVER}/datasplits.arff")
    task = _tags(
        task_id=task_id,
        task_type_id=2 if is_regression else 1,
        task_type="Supervised Regression" if is_regression else "Supervised Classification",
    )
    task += f'<oml:input name="source_data">{source}</oml:input>'
    task += '<oml:input name="estimation_procedure">'
    task += f"{_tags(estimation_procedure=procedure + sizes)}</oml:input>"
    description = _tags(
        id=task_id,
        name="made_up",
        version=1,
        description="Made up.",
        format="ARFF",
        url="{SERVER}/dataset.arff",
        md5_checksum=hashlib.md5(dataset.encode()).hexdigest(),
    )
    return {
        "task.xml": _xml("task", task),
        "description.xml": _xml("data_set_description", description),
        "features.xml": _features(columns),
        "dataset.arff": dataset,
        "datasplits.arff": _splits(len(rows), n_folds, n_repeats),
    }


def _dataset(columns, rows):
    kinds = {name: f"{{{','.join(c)}}}" if c else "numeric" for name, c in columns.items()}
    header = "".join(f"@attribute {name} {kind}\n" for name, kind in kinds.items())
    data = "".join(",".join(map(str, row)) + "\n" for row in rows)
    return f"@relation made_up\n{header}@data\n{data}"


def _features(columns):
    features = [
        _tags(index=index, name=name, data_type="nominal" if labels else "numeric")
        + "".join(_tags(nominal_value=label) for label in labels or [])
        for index, (name, labels) in enumerate(columns.items())
    ]
    return _xml("data_features", "".join(_tags(feature=feature) for feature in features))


def _splits(n_rows, n_folds, n_repeats):
    rows = [
        ("TEST" if row // (repeat + 1) % n_folds == fold else "TRAIN", row, repeat, fold)
        for repeat in range(n_repeats)
        for fold in range(n_folds)
        for row in range(n_rows)
    ]
    return _dataset({"type": ["TRAIN", "TEST"], "rowid": None, "repeat": None, "fold": None}, rows)
