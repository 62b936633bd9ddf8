import argparse
import json
import mmap
import os
import pickle
import random
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from tests.checkpoints.makers import TinyLM, dict_run
from ulpfreeze.checkpoints.run import open_run
from ulpfreeze.errors import InputError
from ulpfreeze.stream.precision import model_format, stored_format

SAVERS = {
    "a.safetensors": lambda state, path: save_file(
        {k: v.contiguous() for k, v in state.items()}, path
    ),
    "a.pt": torch.save,
    "protocol5.pth": lambda state, path: torch.save(state, path, pickle_protocol=5),
    "legacy.bin": lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False),
    "a.npz": lambda state, path: np.savez(path, **{k: v.numpy() for k, v in state.items()}),
    "small.npz": lambda state, path: np.savez_compressed(path, **state),
}


def only(path):
    (checkpoint,) = open_run([path]).checkpoints
    return checkpoint


@pytest.mark.parametrize("name", SAVERS)
def test_each_file_format_is_read(tmp_path, name):
    big = torch.randn(300, 100)
    state = {"big": big, "view": big.clone()[3:9, 1::2].T, "double": torch.randn(3).double()}
    state |= {"scalar": torch.tensor(0.5), "none": torch.empty(0, 3), "half": big[0].half()}
    SAVERS[name](state | {"count": torch.arange(3), "flag": torch.ones(2).bool()}, tmp_path / name)
    checkpoint = only(tmp_path / name)
    assert (checkpoint.step, set(checkpoint.left_out)) == (None, {"count", "flag"})
    for key, tensor in state.items():
        values = checkpoint.weights[key].read()
        assert values.flags.c_contiguous and values.flags.aligned and not values.flags.writeable
        assert values.dtype == (np.float64 if key == "double" else np.float32)
        np.testing.assert_array_equal(values, tensor.numpy())
        assert values.shape == tensor.shape


@pytest.mark.parametrize("name", ["a.safetensors", "a.pt"])
def test_float32_is_mapped_not_copied(tmp_path, name):
    SAVERS[name]({"w": torch.randn(300, 100)}, tmp_path / name)
    owner = only(tmp_path / name).weights["w"].read()
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    assert isinstance(owner, mmap.mmap)


@pytest.mark.parametrize("name", ["a.safetensors", "a.pt"])
@pytest.mark.parametrize(
    "dtype",
    ["bfloat16", "float16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"],
)
def test_every_bit_pattern_of_the_low_precision_dtypes(tmp_path, name, dtype):
    kind = getattr(torch, dtype)
    codes = torch.arange(256**kind.itemsize).to(torch.int16 if kind.itemsize == 2 else torch.uint8)
    SAVERS[name]({"w": codes.view(kind)}, tmp_path / name)
    stored = only(tmp_path / name).weights["w"]
    assert stored.dtype == dtype
    np.testing.assert_array_equal(stored.read(), codes.view(kind).float().numpy())


def test_npy_in_any_byte_and_axis_order(tmp_path):
    values = np.arange(12.0).reshape(3, 4) / 7
    np.save(tmp_path / "w.npy", np.asfortranarray(values.astype(">f4")))
    np.testing.assert_array_equal(
        only(tmp_path / "w.npy").weights["weights"].read(), values.astype("f4")
    )


@pytest.mark.parametrize("name", SAVERS)
def test_tied_tensors_count_once(tmp_path, name):
    state = TinyLM().state_dict()
    state["blocks.1.1.weight"] = state["blocks.0.1.weight"].clone()  # equal, but not tied
    if name.endswith("safetensors"):
        state["lm_head.weight"] = state["lm_head.weight"].clone()
    SAVERS[name](state, tmp_path / name)
    assert only(tmp_path / name).left_out == {"lm_head.weight": "tied to wte.weight"}


@pytest.mark.parametrize("name", ["a.pt", "legacy.bin"])
def test_a_pickled_module_is_read_without_being_built(tmp_path, name):
    model = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3))
    SAVERS[name](model, tmp_path / name)
    assert list(only(tmp_path / name).weights) == [key for key, _ in model.named_parameters()]


class RunsCodeWhenUnpickled:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("name", ["a.pt", "legacy.bin", "protocol5.pth"])
def test_pickled_code_never_runs(tmp_path, name):
    extras = {
        "hook": RunsCodeWhenUnpickled(tmp_path / "ran"),
        "args": argparse.Namespace(path=tmp_path, s={1}),
    }
    SAVERS[name]({"model": {"w": torch.ones(3)}, "step": np.int64(7), **extras}, tmp_path / name)
    assert only(tmp_path / name).step == 7
    SAVERS[name](extras, tmp_path / name)
    np.save(tmp_path / "objects.npy", np.array([extras]))
    (tmp_path / "plain.pt").write_bytes(pickle.dumps(extras))
    for refused in (name, "objects.npy", "plain.pt"):
        with pytest.raises(InputError, match=refused):
            open_run([tmp_path / refused])
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", SAVERS)
def test_truncated_files_are_named(tmp_path, name):
    path = tmp_path / name
    SAVERS[name]({"w": torch.randn(200)}, path)
    data = path.read_bytes()
    for length in (0, 1, 5, 40, len(data) // 2, len(data) - 1):
        path.write_bytes(data[:length])
        with pytest.raises(InputError, match=name):
            open_run([path])


@pytest.mark.parametrize("name", ["a.safetensors", "legacy.bin", "a.npz", "a.pt"])
def test_damage_is_always_an_input_error(tmp_path, name):
    dict_run(tmp_path, model=TinyLM(2, 1), steps=1, every=1)
    contents = torch.load(tmp_path / "step_1.pt")
    path = tmp_path / name
    SAVERS[name](
        contents if name in ("a.pt", "legacy.bin") else TinyLM(2, 1).blocks.state_dict(), path
    )
    data, rng, refused = path.read_bytes(), random.Random(0), 0
    for _ in range(150):
        damaged = bytearray(data)
        damaged[rng.randrange(len(data))] = rng.randrange(256)
        path.write_bytes(damaged)
        try:
            for stored in only(path).weights.values():
                stored.read()
        except InputError:
            refused += 1
    assert refused


def test_git_lfs_pointer(tmp_path):
    (tmp_path / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(InputError, match=r"model\.safetensors is a Git LFS pointer.*git lfs pull"):
        open_run([tmp_path])


@pytest.mark.parametrize(
    "body",
    [
        b"]" * 200 + b"a" * 199,
        b"}N" + b"\x85" * 100_000 + b"Ns",  # a key that would overflow the stack when hashed
        b"}N" + b"2\x86" * 60 + b"Ns",  # a key that would take for ever to hash
        b"(" * 100_000,
    ],
    ids=["lists", "tuples", "doubling", "marks"],
)
def test_deep_pickles_are_refused(tmp_path, body):
    with zipfile.ZipFile(tmp_path / "a.pt", "w") as archive:
        archive.writestr("a/data.pkl", b"\x80\x02" + body + b".")
    with pytest.raises(InputError, match="limit of 100 levels"):
        open_run([tmp_path / "a.pt"])


def test_safetensors_limits(tmp_path):
    path = tmp_path / "a.safetensors"
    path.write_bytes((10**12).to_bytes(8, "little") + b"{}")
    with pytest.raises(InputError, match="over the limit of 100,000,000"):
        open_run([path])
    header = b'{"a":' * 5000
    path.write_bytes(len(header).to_bytes(8, "little") + header)
    with pytest.raises(InputError, match="limit of 100 levels"):
        open_run([path])


@pytest.mark.parametrize(
    "target", ["../other.safetensors", "{}/other.safetensors", "link.safetensors"]
)
def test_an_index_cannot_point_outside(tmp_path, target):
    save_file({"w": torch.ones(2)}, tmp_path / "other.safetensors")
    (folder := tmp_path / "model").mkdir()
    (folder / "link.safetensors").symlink_to(tmp_path / "other.safetensors")
    index = {"weight_map": {"w": target.format(tmp_path)}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(InputError, match="outside its folder"):
        open_run([folder])


def test_reading_does_not_import_torch(tmp_path):
    dict_run(tmp_path, steps=10)
    code = (
        "import sys; from ulpfreeze.checkpoints.run import open_run;"
        "(c,) = open_run(sys.argv[1:]).checkpoints; c.last_updates['wte.weight'].exp_avg.read();"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True)


@pytest.mark.parametrize(
    ("dtype", "name"),
    [
        (torch.float32, None),
        (torch.bfloat16, "bf16"),
        (torch.float16, "fp16"),
        (torch.float8_e4m3fn, "e4m3"),
        (torch.float8_e5m2, "e5m2"),
    ],
)
@pytest.mark.parametrize("cast_back", [False, True])
def test_low_precision_is_detected(tmp_path, dtype, name, cast_back):
    weights = (torch.randn(100, 100, generator=torch.Generator().manual_seed(0)) / 50).to(dtype)
    state = {"w": weights.float() if cast_back else weights, "norm": torch.ones(50_000)}
    torch.save(state | {"positions": torch.arange(200.0)}, tmp_path / "a.pt")
    checkpoint = only(tmp_path / "a.pt")
    assert (
        stored_format(checkpoint.weights["w"]) == model_format(checkpoint.weights.values()) == name
    )
    assert stored_format(checkpoint.weights["norm"]) is None
    assert stored_format(checkpoint.weights["positions"]) is None
