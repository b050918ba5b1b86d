import json
import sys

import jax
import pytest

from flax_extra.cli import _bench, _bench_job, main

MODELS = """
from flax import linen, nnx

print("a module that chatters")
instance = linen.Dense(3)
number = 3

def linear():
    return linen.Dense(3)

def with_rngs(rngs):
    return nnx.Linear(4, 3, rngs=rngs)

def seeded():
    return with_rngs(nnx.Rngs(0))

def unfinished(features):
    return linen.Dense(features)
"""


@pytest.fixture(autouse=True)
def own_models(tmp_path, monkeypatch):
    (tmp_path / "own_models.py").write_text(MODELS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("own_models", None)


@pytest.fixture
def measured(monkeypatch):
    """Stops the command where it would measure, and gives the arguments."""

    def stop(model, inputs, **options):
        raise StopIteration(model, inputs, options)

    def run(command):
        with pytest.raises(StopIteration) as stopped:
            main(["bench", *command.split()])
        return stopped.value.args

    monkeypatch.setattr(_bench_job, "measure", stop)
    return run


@pytest.mark.devices(2)
def test_json_for_a_model_of_ones_own(capsys):
    options = "--input-shape 2x4 --batch-size 6 --runs 2 --devices 2 --optimizer adam --json"
    assert main(["bench", "own_models:linear", *options.split()]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["n_params"], found["n_devices"], found["input_shape"]) == (15, 2, [2, 4])
    assert len(found["full_runs"]) == 2
    assert found["examples_per_second"] == pytest.approx(6 / found["full_seconds"])


@pytest.mark.slow
def test_a_table_for_rnnlm(capsys):
    options = "--input-shape 4 --batch-size 2 --runs 1 --devices 1 --precision bfloat16"
    assert main(["bench", "rnnlm", *options.split()]) == 0
    table = capsys.readouterr().out
    assert table.startswith("rnnlm on [2, 4] in bfloat16, with sgd\n")
    assert "328,960" in table


def test_alexnets_defaults(measured):
    model, inputs, _ = measured("alexnet")
    assert (model.n_classes, inputs.shape, inputs.dtype) == (1000, (128, 224, 224, 3), "float32")


@pytest.mark.parametrize("name", ["instance", "with_rngs", "seeded"])
def test_other_kinds_of_factory(measured, name):
    model, inputs, _ = measured(f"own_models:{name} --input-shape 4")
    key = jax.random.key(0)
    assert jax.eval_shape(model.init, key, inputs)["params"]["kernel"].shape == (4, 3)


@pytest.mark.parametrize("name", _bench.OPTIMIZERS)
def test_every_optimizer_on_offer_exists(measured, name):
    assert callable(measured(f"rnnlm --optimizer {name}")[2]["optimizer"].update)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("resnet", "unknown model 'resnet': choose alexnet, rnnlm or module:factory"),
        ("missing:model", "cannot load missing:model: No module named 'missing'"),
        ("own_models:missing", "has no attribute 'missing'"),
        ("own_models:number", "must be a function or a class"),
        ("own_models:unfinished", "missing a required argument: 'features'"),
        ("own_models:linear", "needs --input-shape"),
        ("own_models:with_rngs --input-shape 5", "float32[32, 5] do not fit the model"),
        ("alexnet --input-shape 32,32,3", "at least 67 x 67"),
        ("alexnet --batch-size 1000000000", "does not fit in memory"),
        ("alexnet --batch-size 0", "--batch-size must be"),
        ("alexnet --runs 0", "--runs must be"),
    ],
)
def test_mistakes_get_one_line(command, message, capsys):
    assert main(["bench", *command.split()]) == 1
    lines = capsys.readouterr().err.replace("a module that chatters\n", "").splitlines()
    assert len(lines) == 1
    assert message in lines[0]


@pytest.mark.parametrize("shape", ["", "3,0", "a,b", "2.5"])
def test_a_malformed_shape(shape, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", "alexnet", "--input-shape", shape])
    assert "expected sizes such as 28,28,1" in capsys.readouterr().err
