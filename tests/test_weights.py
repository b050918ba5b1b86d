import json
import os
import stat

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from flax_extra.state import Checkpoint
from flax_extra.weights import load_weights, save_weights

safetensors = pytest.importorskip("safetensors.numpy")

KERNEL = np.arange(8, dtype=np.float32).reshape(2, 4) / 3
TREE = {"dense": {"kernel": KERNEL, "bias": np.ones(4, np.float32)}, "count": np.int32(257)}


@pytest.fixture
def file(tmp_path):
    save_weights(tmp_path / "model.safetensors", TREE)
    return tmp_path / "model.safetensors"


def assert_same(found, wanted):
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), found, wanted)


def test_a_round_trip_keeps_names_values_and_types(tmp_path):
    tree = {
        **TREE,
        "views": {"transposed": KERNEL.T, "strided": KERNEL[:, ::2], "empty": KERNEL[:0]},
        "half": np.asarray(KERNEL, jnp.bfloat16),
        "int8": np.array([-128, 127], np.int8),
    }
    path = tmp_path / "new" / "all.safetensors"
    save_weights(path, {**tree, "half": nn.Partitioned(jnp.asarray(tree["half"]), (None, "x"))})
    assert_same(safetensors.load_file(path)["views/transposed"], KERNEL.T)
    assert_same(load_weights(path), tree)
    assert_same(load_weights(path.parent), tree)
    (plain := tmp_path / "plain").touch()
    assert stat.S_IMODE(path.stat().st_mode) == stat.S_IMODE(plain.stat().st_mode)
    save_weights(tmp_path / "again", dict(reversed(tree.items())))
    assert (tmp_path / "again").read_bytes() == path.read_bytes()


def test_dtype_casts_floats_alone_and_a_refused_save_keeps_the_old_file(file):
    save_weights(file, TREE, dtype="bfloat16")
    for tree, options, message in [
        ({"w": np.float32(1e5)}, {"dtype": "float16"}, "w holds 100000, which is too large"),
        ({"a/b": KERNEL, "a": {"b": KERNEL}}, {}, "two arrays whose path is a/b"),
        ({"rng": jax.random.key(0)}, {}, "rng is a random key"),
        ({"name": "text"}, {}, "name has the type <U4"),
        (KERNEL, {}, "a bare array"),
        ({}, {}, "must hold named arrays"),
        (TREE, {"dtype": "int8"}, "dtype must be a floating-point type"),
    ]:
        with pytest.raises(ValueError, match=message):
            save_weights(file, tree, **options)
    with pytest.raises(ValueError, match="is a folder: name a file"):
        save_weights(file.parent, TREE)
    loaded = load_weights(file)
    assert_same(loaded["dense"]["kernel"], KERNEL.astype(jnp.bfloat16))
    assert_same(loaded["count"], np.int32(257))
    assert list(file.parent.iterdir()) == [file]


@pytest.mark.devices(2)
def test_like_gives_its_structure_shardings_and_floating_types(file):
    sharding = NamedSharding(Mesh(np.array(jax.devices()[:2]), ("x",)), PartitionSpec(None, "x"))
    kernel = nn.Partitioned(jax.ShapeDtypeStruct((2, 4), "float32", sharding=sharding), (None, "x"))
    like = {"dense": {"kernel": kernel, "bias": jnp.zeros(4, "bfloat16")}, "count": 0}
    loaded = load_weights(file, like)
    assert jax.tree.structure(loaded) == jax.tree.structure(like)
    assert loaded["dense"]["kernel"].value.sharding == sharding
    assert loaded["dense"]["bias"].dtype == jnp.bfloat16
    assert not loaded["dense"]["bias"].committed
    save_weights(file, loaded, dtype="float32")
    assert_same(load_weights(file), TREE)


@pytest.mark.devices(2)
def test_shapes_traced_under_a_mesh_are_placed_on_it(file):
    def init():
        kernel = jnp.zeros((2, 4), out_sharding=PartitionSpec("x"))
        return {**TREE, "dense": {**TREE["dense"], "kernel": kernel}}

    with jax.set_mesh(jax.make_mesh((2,), ("x",), devices=jax.devices()[:2])):
        like = jax.eval_shape(init)
        placed = load_weights(file, like)
    assert placed["dense"]["kernel"].addressable_shards[0].data.shape == (1, 4)
    assert_same(jax.device_get(placed), TREE)
    assert_same(jax.device_get(load_weights(file, like)), TREE)


def test_every_mismatch_is_listed_by_name(file):
    like = {"dense": {"kernel": KERNEL.T, "scale": KERNEL, "shift": KERNEL}}
    with pytest.raises(ValueError, match="does not fit like") as error:
        load_weights(file, like)
    assert (
        "missing: dense/scale, dense/shift; unexpected: count, dense/bias; "
        "misshapen: dense/kernel is (2, 4) and should be (4, 2)"
    ) in str(error.value)
    with pytest.raises(ValueError, match="dense/bias is stored as float32, but like has int8"):
        load_weights(file, jax.tree.map(lambda leaf: leaf.astype(np.int8), TREE))


def test_rename_moves_transforms_and_drops(file):
    rename = {"dense/kernel": ("layer/w", np.transpose), "dense/bias": "layer/b"}.get
    wanted = {"layer": {"w": KERNEL.T, "b": TREE["dense"]["bias"]}}
    assert_same(load_weights(file, rename=rename), wanted)
    assert_same(load_weights(file, wanted, rename=rename), wanted)
    for rename, message in [
        (lambda name: "w", "gives w twice, from count and dense/bias"),
        (lambda name: name.replace("count", "dense"), "both a tensor dense and tensors under"),
        (lambda name: 3, "rename must return a path, .* but gave 3 for count"),
    ]:
        with pytest.raises(ValueError, match=message):
            load_weights(file, rename=rename)


def test_indexed_shards_and_what_can_be_wrong_with_them(tmp_path):
    first, second = (f"model-0000{i}-of-00002.safetensors" for i in (1, 2))
    index = tmp_path / "model.safetensors.index.json"
    with pytest.raises(FileNotFoundError, match=r"holds no \.safetensors file"):
        load_weights(tmp_path)
    safetensors.save_file({"a/w": KERNEL}, tmp_path / first)
    with pytest.raises(FileNotFoundError, match="shards without their"):
        load_weights(tmp_path)
    index.write_text(json.dumps({"weight_map": {"a/w": first, "b": second}}))
    with pytest.raises(FileNotFoundError, match=f"lacks {second}"):
        load_weights(tmp_path)
    safetensors.save_file({"c": KERNEL}, tmp_path / second)
    with pytest.raises(ValueError, match="lacks b, which its index lists"):
        load_weights(tmp_path)
    safetensors.save_file({"b": -KERNEL}, tmp_path / second)
    assert_same(load_weights(tmp_path), {"a": {"w": KERNEL}, "b": -KERNEL})
    index.write_text("{")
    with pytest.raises(ValueError, match="is not JSON with a weight_map"):
        load_weights(tmp_path)


OLD = {"a": KERNEL, "b": -KERNEL}
NEW = {"a": KERNEL + 1, "b": KERNEL + 2}


def write_shards(folder, tensors):
    places = {"a": "model-00001-of-00002.safetensors", "b": "model-00002-of-00002.safetensors"}
    for name, file in places.items():
        safetensors.save_file({name: tensors[name]}, folder / file)
    index = folder / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": places}))
    return index


def test_a_file_saved_beside_shards_replaces_them_and_loses_none(tmp_path):
    for count in (1, 2):
        index = write_shards(tmp_path, OLD)
        with pytest.raises(ValueError, match="random key"):
            save_weights(tmp_path / "model.safetensors", {"a": jax.random.key(0)})
        assert index.exists()
        save_weights(tmp_path / "model.safetensors", NEW)
        os.utime(tmp_path / "model.safetensors", (0, 0))  # A copy may have any time.
        assert_same(load_weights(tmp_path), NEW)
        assert_same(load_weights(f"{index}.replaced-{count}"), OLD)


def test_a_folder_that_another_writer_left_with_a_file_and_shards(tmp_path):
    index, file = write_shards(tmp_path, OLD), tmp_path / "model.safetensors"
    safetensors.save_file(NEW, file)
    assert_same(load_weights(tmp_path), NEW)
    later = file.stat().st_mtime + 10
    os.utime(index, (later, later))  # A copy in alphabetical order ends with the index.
    assert_same(load_weights(tmp_path), NEW)
    os.utime(file, (0, 0))
    with pytest.raises(ValueError, match=r"several sets of weights.*which look newer"):
        load_weights(tmp_path)
    assert_same(load_weights(index), OLD)
    assert_same(load_weights(file), NEW)
    write_shards(tmp_path, NEW)  # The same weights twice are one set.
    assert_same(load_weights(tmp_path), NEW)
    next(tmp_path.glob("model-*")).unlink()
    assert_same(load_weights(tmp_path), NEW)


def test_shards_hide_no_other_file_of_the_same_tensors(tmp_path):
    write_shards(tmp_path, OLD)
    save_weights(tmp_path / "adapter.safetensors", {"lora_a": KERNEL})
    save_weights(tmp_path / "copy.safetensors", OLD)
    assert_same(load_weights(tmp_path), OLD)
    save_weights(tmp_path / "tuned.safetensors", NEW)
    with pytest.raises(ValueError, match=r"several sets of weights .*tuned\.safetensors"):
        load_weights(tmp_path)


def test_damaged_absent_and_ambiguous_files(file):
    content = file.read_bytes()
    file.with_name("._model.safetensors").write_bytes(b"what macOS leaves on a drive")
    assert_same(load_weights(file.parent), TREE)
    for damaged in (content[:-1], content[:20], b"", b"version https://git-lfs"):
        file.write_bytes(damaged)
        with pytest.raises(ValueError, match=r"model\.safetensors is truncated, damaged or not"):
            load_weights(file)
    safetensors.save_file({"w": KERNEL.astype(jnp.float8_e4m3fn)}, file)
    with pytest.raises(ValueError, match="has the type F8_E4M3"):
        load_weights(file)
    with pytest.raises(FileNotFoundError, match="does not exist"):
        load_weights(file.with_name("other"))
    file.with_name("adapter.safetensors").write_bytes(content)
    with pytest.raises(ValueError, match="several sets of weights"):
        load_weights(file.parent)


@pytest.mark.parametrize(
    "head", [{"kernel": np.zeros((2, 9))}, {"scale": np.zeros(4)}, TREE["dense"]]
)
def test_missing_paths_keep_the_values_of_like_whatever_the_file_has(file, head):
    head = jax.tree.map(lambda leaf: leaf + 7, head)
    loaded = load_weights(file, {"dense": head, "count": np.int32(0)}, missing="dense/*")
    np.testing.assert_equal(loaded, {"dense": head, "count": 257})


@pytest.mark.parametrize(
    ("like", "missing", "message"),
    [
        (None, "dense/*", "pass the variables as like"),
        (TREE, ["count", "dense"], "'dense' matches nothing in like.*dense/bias"),
        (TREE, True, "must be a glob"),
        (TREE | {"head": KERNEL}, "dense/*", "missing: head"),
        (TREE | {"head": jax.ShapeDtypeStruct((2,), "float32")}, "head", "only shapes"),
    ],
)
def test_missing_excuses_only_what_it_can(file, like, missing, message):
    with pytest.raises(ValueError, match=message):
        load_weights(file, like, missing=missing)


@pytest.mark.parametrize("path", ["runs/best", "other/model.safetensors", "best"])
def test_a_mistyped_path_is_no_name_on_the_hub(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    with pytest.raises(FileNotFoundError, match="does not exist"):
        load_weights(path)


def test_a_checkpoint_is_no_tree_of_weights(tmp_path):
    with pytest.raises(ValueError, match="got a Checkpoint: pass its eval_variables"):
        save_weights(tmp_path / "model.safetensors", Checkpoint(1, TREE))
