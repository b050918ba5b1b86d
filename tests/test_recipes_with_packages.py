"""The recipes that need another library, each against an answer of that library's own."""

import importlib.util
import os

import numpy as np
import pytest

from flax_extra.weights import load_weights
from tests.pages import ROOT
from tests.toys import assert_close, run_python

pytestmark = pytest.mark.slow
RECIPES = ROOT / "docs" / "recipes"
RESNET = "timm/resnet18.a1_in1k"


def run_apart(name, packages, check, folder, n_devices=2):
    """Keras and the converter change JAX and Flax as they are imported, so they get a process."""
    for package in packages:
        if importlib.util.find_spec(package) is None:
            pytest.skip(f"needs {package}")
    start = f"""
        import os, pathlib, numpy as np
        from tests.pages import run_page

        os.environ["KERAS_HOME"] = "keras"
        page = run_page(pathlib.Path({str(RECIPES / name)!r}))
    """
    result = run_python(start + check, cwd=folder, n_devices=n_devices)
    print(result.stdout)
    assert result.returncode == 0, result.stderr


def test_plain_functions_equinox_and_keras(tmp_path):
    check = """
        for logits in page.plain_logits, page.equinox_logits, page.keras_logits:
            assert np.mean(logits.argmax(1) == page.labels[1536:]) > 0.8
        x = page.x[1536:]
        np.testing.assert_allclose(page.trained_mlp(x[0]), page.equinox_logits[0], atol=1e-4)
        np.testing.assert_allclose(page.model(x), page.keras_logits, atol=1e-4)
        assert np.abs(page.model.layers[1].moving_mean.numpy()).max() > 0.1
    """
    run_apart("other-libraries.md", ["equinox", "keras"], check, tmp_path)


def test_onnx(tmp_path):
    check = """
        assert np.mean(page.logits.argmax(1) == page.labels[1536:]) > 0.8
        [one] = page.session.run(None, {page.session.get_inputs()[0].name: page.images[-1:]})
        np.testing.assert_allclose(one, page.logits[-1:], atol=1e-4)
    """
    run_apart("onnx.md", ["jax2onnx", "onnxruntime"], check, tmp_path)


def torch_features(torch, weights, x):
    functional = torch.nn.functional
    weights = {name: torch.tensor(array) for name, array in weights.items()}

    def layer(x, conv, norm, stride):
        kernel = weights[f"{conv}.weight"]
        x = functional.conv2d(x, kernel, None, stride, kernel.shape[-1] // 2)
        leaves = "running_mean", "running_var", "weight", "bias"
        return functional.batch_norm(x, *(weights[f"{norm}.{leaf}"] for leaf in leaves))

    x = (x - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    x = torch.tensor(x).float().permute(0, 3, 1, 2)
    x = functional.max_pool2d(layer(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
    for block in [f"layer{stage}.{index}" for stage in (1, 2, 3, 4) for index in (0, 1)]:
        stride = 2 if f"{block}.downsample.0.weight" in weights else 1
        y = layer(x, f"{block}.conv1", f"{block}.bn1", stride).relu()
        if stride == 2:
            x = layer(x, f"{block}.downsample.0", f"{block}.downsample.1", 2)
        x = (x + layer(y, f"{block}.conv2", f"{block}.bn2", 1)).relu()
    return x.mean((2, 3)).numpy()


@pytest.mark.skipif(os.environ.get("FLAX_EXTRA_TEST_DOWNLOADS") != "1", reason="downloads a model")
def test_transfer_learning(tmp_path, monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "")  # A ResNet is worth compiling with optimisations.
    check = """
        import jax

        print(page.checkpoint)
        assert page.checkpoint.metric("accuracy") > 0.5  # Chance is 0.1.
        pretrained = {name: tree["resnet"] for name, tree in page.variables.items()}
        statistics = page.checkpoint.model_state["batch_stats"]["resnet"]
        np.testing.assert_equal(*jax.device_get((statistics, pretrained["batch_stats"])))
        x = np.random.default_rng(0).random((2, 48, 48, 3), np.float32)
        logits = jax.jit(page.ResNet18(10).apply)(pretrained, x)
        np.savez("found.npz", x=x, logits=logits, **pretrained["params"]["fc"])
    """
    run_apart("transfer.md", ["huggingface_hub", "safetensors"], check, tmp_path, n_devices=1)

    torch = pytest.importorskip("torch")
    with np.load(tmp_path / "found.npz") as found:
        features = torch_features(torch, load_weights(RESNET), found["x"])
        assert_close(found["logits"], features @ found["kernel"] + found["bias"], 1e-3)
