import http.server
import importlib.util
import math
import socket
import subprocess
import sys
import threading
import urllib.request
import warnings

import pytest

from flax_extra.report import History, VisdomPlotter
from tests.report.events import checkpoint, progress, small_loop, trained
from tests.report.visdom_server import VisdomServer, eventually


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    # Not imported here: only the server's process needs it.
    if importlib.util.find_spec("visdom") is None:
        pytest.skip("visdom is not installed")
    server = VisdomServer(tmp_path_factory.mktemp("visdom"))
    try:
        server.start()
        yield server
    finally:
        server.kill()


@pytest.fixture
def env(request):
    return request.node.name


def losses(history):
    return {row["step"]: row["train/loss"] for row in history.rows}


def test_the_points_read_back_are_the_losses_trained(server, env):
    history = History()
    with VisdomPlotter(server.url, env) as plotter:
        loop = small_loop(300, n_steps_per_checkpoint=50, on_step=lambda p: plotter(history(p)))
        for point in loop:
            plotter(point.with_metrics("eval", {"loss": point.step}))
    lines = server.lines(env, "loss")
    assert len(lines["train"]) == 300
    assert lines["train"] == losses(history)
    assert lines["eval"] == {step: step for step in [1, 51, 101, 151, 201, 251, 300]}
    assert {"loss", "error", "seconds_per_step"} <= server.windows(env).keys()


def test_each_fold_and_repeat_has_a_line(server, env):
    with VisdomPlotter(server.url, env) as plotter:
        for repeat, fold in [(0, 0), (0, 1), (1, 0)]:
            plotter(progress(1, 10 * repeat + fold, fold=fold, repeat=repeat))
    assert server.lines(env, "loss") == {
        "fold 0, repeat 0": {1: 0},
        "fold 1, repeat 0": {1: 1},
        "fold 0, repeat 1": {1: 10},
    }


def test_curves_arrive_while_training_goes_on(server, env):
    with VisdomPlotter(server.url, env) as plotter:
        for step in (1, 2):
            plotter(progress(step))
            eventually(lambda step=step: step in server.lines(env, "loss").get("train", {}))
        eventually(lambda: all(thread.name != "visdom" for thread in threading.enumerate()))
        assert server.lines(env, "loss") == {"train": {1: 1.0, 2: 0.5}}


def test_a_long_run_keeps_a_bounded_number_of_true_points(server, env):
    with VisdomPlotter(server.url, env, max_points=100) as plotter:
        for step in range(1, 5001):
            plotter(progress(step))
    line = server.lines(env, "loss")["train"]
    assert 50 <= len(line) <= 100
    assert line == {step: 1 / step for step in [1, *line, 5000]}


def test_names_stay_text_and_nan_is_a_gap(server, env):
    name = "<a href='x'>$a$ & b</a>"
    with VisdomPlotter(server.url, env) as plotter:
        plotter(checkpoint(1, **{name: {name: math.nan}}))
    assert server.windows(env)[name]["type"] == "plot"
    assert server.lines(env, name) == {"&lt;a href='x'&gt;&#36;a&#36; &amp; b&lt;/a&gt;": {1: None}}


def test_a_resumed_run_continues_the_curves_and_a_new_run_replaces_them(server, env):
    def run(steps, loss):
        with VisdomPlotter(server.url, env) as plotter:
            for step in steps:
                plotter(checkpoint(step, **{"a&b": {"loss": loss}}))
        return server.lines(env, "loss")

    assert run([2], 0.0) == {"a&amp;b": {2: 0}}
    assert run([1, 2, 3], 1.0) == {"a&amp;b": {1: 1, 2: 1, 3: 1}}
    assert run([3, 4], 2.0) == {"a&amp;b": {1: 1, 2: 1, 3: 2, 4: 2}}
    assert run([1], 3.0) == {"a&amp;b": {1: 3}}


@pytest.mark.parametrize(
    ("route", "status"), [("/win_exists", 502), ("/win_data", 503), ("/win_data", 200)]
)
def test_a_failing_proxy_does_not_cost_a_resumed_run_its_curves(server, env, route, status):
    failures = [status]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    class Proxy(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            if self.path == route and failures:
                code, reply = failures.pop(), b"<html>Try again later</html>"
            else:
                with direct.open(server.url + self.path, body) as answer:
                    code, reply = answer.status, answer.read()
            self.send_response_only(code)
            self.end_headers()
            self.wfile.write(reply)

    with VisdomPlotter(server.url, env) as plotter:
        plotter(progress(1))
    with http.server.HTTPServer(("127.0.0.1", 0), Proxy) as proxy:
        threading.Thread(target=proxy.serve_forever, args=[0.01], daemon=True).start()
        plotter = VisdomPlotter(f"127.0.0.1:{proxy.server_port}", env, timeout=30)
        with warnings.catch_warnings(record=True, action="always") as caught, plotter:
            plotter(progress(2))
            eventually(lambda: 2 in server.lines(env, "loss")["train"])
        proxy.shutdown()
    assert ["cannot reach Visdom" in str(warning.message) for warning in caught] == [True]
    assert server.lines(env, "loss") == {"train": {1: 1.0, 2: 0.5}}


@pytest.mark.slow
def test_a_script_that_closes_nothing_loses_nothing(server, env):
    script = (
        "from flax_extra.report import VisdomPlotter; from flax_extra.state import Progress\n"
        f"plotter = VisdomPlotter({server.url!r}, {env!r})\n"
        "for step in range(1, 2001): plotter(Progress(step, 0, 0.5))"
    )
    subprocess.run([sys.executable, "-W", "error", "-c", script], check=True)
    assert len(server.lines(env, "loss")["train"]) == 2000


@pytest.mark.slow
@pytest.mark.parametrize(("fail", "recover"), [("freeze", "thaw"), ("kill", "start")])
def test_an_outage_costs_one_warning_and_the_curves_return(server, env, fail, recover):
    history = History()
    plotter = VisdomPlotter(server.url, env, timeout=1)
    loop = small_loop(10, on_step=lambda p: plotter(history(p)))
    list(loop)
    eventually(lambda: server.lines(env, "loss") == {"train": losses(history)})

    def train_on():
        loop.n_steps += 5
        return list(loop)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        getattr(server, fail)()
        try:
            eventually(lambda: train_on() and caught)
            assert train_on()[-1].is_last
        finally:
            getattr(server, recover)()
        eventually(lambda: server.lines(env, "loss") == {"train": losses(history)})
        plotter.close()
    (warning,) = caught
    assert f"cannot reach Visdom at {server.url}" in str(warning.message)


@pytest.mark.parametrize("listens", [False, True], ids=["absent", "silent"])
def test_training_finishes_without_a_server(listens, capfd):
    with socket.socket() as own_port:
        own_port.bind(("127.0.0.1", 0))
        if listens:
            own_port.listen()
        plotter = VisdomPlotter(f"127.0.0.1:{own_port.getsockname()[1]}", timeout=0.2)
        with pytest.warns(RuntimeWarning, match="cannot reach Visdom") as caught, plotter:
            steps = [plotter(point).step for point in small_loop(20)]
        eventually(lambda: all(thread.name != "visdom" for thread in threading.enumerate()))
    assert steps == list(range(1, 21))
    assert len(caught) == 1
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"server": "ftp://127.0.0.1"}, "server must be a URL"),
        ({"server": "http://127.0.0.1:port"}, "server must be a URL"),
        ({"server": 8097}, "server must be a URL"),
        ({"server": "http://me:secret@127.0.0.1"}, "logging in is not supported"),
        ({"env": ""}, "env must be a name"),
        ({"timeout": 0}, "timeout must be a positive"),
        ({"max_points": 1}, "max_points must be"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        VisdomPlotter(**{"server": "http://127.0.0.1", **options})


@pytest.mark.parametrize("same_plotter", [False, True])
@pytest.mark.parametrize("step", [1, 4])
def test_a_later_evaluation_hides_nothing_and_a_rollback_does(server, env, step, same_plotter):
    plotter = VisdomPlotter(server.url, env, timeout=30)

    def draw(*events):
        with plotter if same_plotter else VisdomPlotter(server.url, env, timeout=30) as plot:
            for event in events:
                plot(event)
        return server.lines(env, "loss")

    points = {1: trained(1), 4: trained(4, after=1), 6: trained(6, after=4)}
    draw(*points.values())
    tested = points[step].with_metrics("test", {"loss": 3})
    assert draw(tested) == {"train": {1: 1, 4: 1, 6: 1}, "test": {step: 3}}
    again = trained(7, after=4, attempt=2)
    assert draw(again) == {"train": {1: 1, 4: 1, 7: 2}, "test": {step: 3}}


def test_a_resumed_cross_validation_keeps_the_finished_folds(server, env):
    for events in [(0, 1), (1, 1), (1, 2)], [(1, 1)]:
        with VisdomPlotter(server.url, env, timeout=30) as plotter:
            for fold, step in events:
                plotter(progress(step, loss=len(events), fold=fold, repeat=0))
    assert server.lines(env, "loss") == {"fold 0, repeat 0": {1: 3}, "fold 1, repeat 0": {1: 1}}
