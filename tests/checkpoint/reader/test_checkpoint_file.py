import collections
import io
import json
import pickle
import re
import shutil
import struct
import sys
import zipfile
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

from lightning_cfg.checkpoint.reader.byte_source import translate_read_errors
from lightning_cfg.checkpoint.reader.checkpoint_file import StandIn, open_checkpoint
from lightning_cfg.checkpoint.reader.materialization import ValueRestorer, read_checkpoint
from lightning_cfg.checkpoint.reader.tensors import TensorReader
from lightning_cfg.errors import CheckpointError
from tests.checkpoint.reader.fuzzing import fuzz_file, get_open_result, make_archive, read_members
from tests.support import run_python

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

atoms = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary()
keys = st.recursive(
    atoms, lambda inner: st.tuples(inner, inner) | st.frozensets(inner, max_size=3), max_leaves=4
)
plain_values = st.recursive(
    keys | st.sets(keys, max_size=3) | st.complex_numbers(allow_nan=False) | st.binary().map(bytearray),
    lambda inner: (
        st.lists(inner, max_size=5)
        | st.lists(inner, max_size=5).map(tuple)
        | st.dictionaries(keys, inner, max_size=3)
        | st.dictionaries(keys, inner, max_size=3, dict_class=collections.OrderedDict)
    ),
    max_leaves=10,
)


def read_contents(path):
    with open_checkpoint(path) as file:
        return file.contents


def save_samples():
    eye = torch.eye(2)
    state = torch.nn.BatchNorm1d(2).state_dict()
    special = [
        eye.to_sparse(),
        torch.quantize_per_tensor(eye, 0.1, 0, torch.qint8),
        torch.nn.Parameter(eye.t()),
    ]
    hparams = {"path": Path("a"), "call": partial(print, 1), "bytes": b"a", "set": {(1, 2)}}
    for protocol in (2, 4):
        checkpoint = {"state_dict": state, "special": special, "hyper_parameters": hparams}
        torch.save(checkpoint, f"{protocol}.ckpt", pickle_protocol=protocol)
    save_file(state, "a.safetensors")
    dcp.save(
        {"state_dict": state, "optimizer_0": {"groups": [{"lr": 0.1}]}}, checkpoint_id="sharded", no_dist=True
    )
    return ["2.ckpt", "4.ckpt", "a.safetensors", "sharded"]


@given(plain_values, st.integers(2, 5))
def test_open_checkpoint_plain_values_are_returned_unchanged(value, protocol):
    torch.save({"value": value}, "a.ckpt", pickle_protocol=protocol)
    read = read_contents("a.ckpt")["value"]
    assert read == value and type(read) is type(value)


@pytest.mark.parametrize("protocol", [2, 4])
def test_open_checkpoint_objects_become_placeholders(protocol):
    loop = ([],)
    loop[0].append(loop)
    saved = {"path": Path("a/b"), "class": torch.nn.ReLU, "module": torch.nn.Dropout(0.25), "loop": loop}
    saved["deque"] = collections.deque([1, 2])
    torch.save(saved, "a.ckpt", pickle_protocol=protocol)
    read = read_contents("a.ckpt")
    assert repr(read["path"]).endswith(("PosixPath('a', 'b')", "PosixPath('a/b')"))
    assert isinstance(read["class"], StandIn) and repr(read["class"]) == "torch.nn.modules.activation.ReLU"
    assert (read["module"].name, read["module"].state["p"]) == ("torch.nn.modules.dropout.Dropout", 0.25)
    assert read["deque"].elements == [1, 2]
    assert read["loop"][0][0] is read["loop"]


def test_open_checkpoint_named_code_is_not_imported_or_called(tmp_path, monkeypatch):
    Path("named_by_a_file.py").write_text("open('imported', 'w').close()")
    monkeypatch.syspath_prepend(tmp_path)
    calls = b"\x80\x02}(K\x01cnamed_by_a_file\nf\n)RK\x02cos\nmkdir\nX\x06\0\0\0called\x85Ru."
    Path("a.ckpt").write_bytes(make_archive(calls))
    assert repr(read_contents("a.ckpt")) == "{1: named_by_a_file.f(), 2: os.mkdir('called')}"
    with pytest.raises(CheckpointError, match="named_by_a_file"):
        read_checkpoint("a.ckpt")
    assert "named_by_a_file" not in sys.modules
    assert not Path("imported").exists() and not Path("called").exists()


def test_stand_in_cyclic_state_has_bounded_repr():
    stand_in = StandIn("a.B", ())
    stand_in.state = collections.OrderedDict.fromkeys(range(100), [stand_in] * 100)
    assert repr(stand_in).startswith("a.B({0: [a.B(") and len(repr(stand_in)) < 5000


def save_to_bytes(value, **options):
    torch.save(value, stream := io.BytesIO(), **options)
    return stream.getvalue()


VALID_FILE = save_to_bytes({"weight": torch.ones(4, 5)})


def edit_pickle(old, new):
    members = read_members(VALID_FILE)
    assert members["data.pkl"].count(old) == 1
    return make_archive(members["data.pkl"].replace(old, new), members)


def make_safetensors(**entry):
    header = json.dumps({"a": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4], **entry}}).encode()
    return struct.pack("<Q", len(header)) + header + bytes(4)


BAD_FILES = {
    "it is empty": b"",
    "truncated": VALID_FILE[:-30],
    "neither a torch.save archive": b"epoch,loss\n0,1.5\n",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\n",
    "before 1.6": save_to_bytes({}, _use_new_zipfile_serialization=False),
    "holds a torch.nn.modules.activation.ReLU": save_to_bytes(torch.nn.ReLU()),
    "torch.save did not write": VALID_FILE.replace(b"data.pkl", b"data.txt"),
    "TorchScript": make_archive(b"", {"constants.pkl": b""}),
    "big-endian": make_archive(b"", {"byteorder": b"big"}),
    "checksum": VALID_FILE.replace(b"weight", b"Weight"),
    "compressed zip": make_archive(bytes(10_000_000), compression=zipfile.ZIP_DEFLATED),
    "[4, 5] exceeds": edit_pickle(b"K\x05K\x01\x86", b"K\x06K\x01\x86"),
    "storage of 80 bytes": edit_pickle(b"QK\x00", b"QK\x01"),
    "out of range": edit_pickle(b"K\x05K\x01\x86", b"J\xfb\xff\xff\xffK\x01\x86"),
    "wrong size": edit_pickle(b"K\x14t", b"K\x15t"),
    "state of a tensor": edit_pickle(b"Q", b"Q}b"),
    "memo of": make_archive(b"\x80\x02}r\xff\xff\xff\x7f."),
    "ends early": make_archive(b"\x80\x04\x8e" + struct.pack("<Q", 1 << 40) + b"."),
    "holds a list": make_archive(b"\x80\x04\x95" + struct.pack("<Q", 1 << 40) + b"]."),
    "opcode b'\\x82'": make_archive(b"\x80\x02\x82\x01."),
    "a key is a tuple": make_archive(b"\x80\x02})" + b"\x85" * 1_000_000 + b"Ns."),
    "tuple of more than": make_archive(
        b"\x80\x02c__builtin__\nset\n])" + b"q\x00h\x00\x86" * 80 + b"a\x85R."
    ),
    "of type int": make_archive(b"\x80\x02c__builtin__\nbytearray\nJ\xff\xff\xff\x7f\x85R."),
    "expands": make_archive(
        b"\x80\x03cbuiltins\nbytearray\nq\x00B\x00\x00\x10\x00"
        + bytes(1 << 20)
        + b"\x85q\x01"
        + b"h\x00h\x01R" * 5000
        + b"."
    ),
    "replaces a method": make_archive(b"\x80\x02ccollections\nOrderedDict\n)R}X\x05\0\0\0itemsNsb."),
    "lies past its end": make_safetensors(data_offsets=[0, 1 << 40]),
    "does not fit its shape": make_safetensors(shape=[1 << 40]),
    "even last dimension": make_safetensors(dtype="F4", shape=[8, 1]),
    "unsupported dtype": make_safetensors(dtype="F3"),
}


@pytest.fixture(scope="module")
def bad_file_messages(tmp_path_factory):
    directory = tmp_path_factory.mktemp("bad")
    paths = [directory / f"{number}.ckpt" for number in range(len(BAD_FILES))]
    for path, data in zip(paths, BAD_FILES.values(), strict=True):
        Path(path).write_bytes(data)
    messages = json.loads(run_python("-m", "tests.checkpoint.reader.fuzzing", 0, *paths).stdout)
    return dict(zip(BAD_FILES, messages, strict=True))


@pytest.mark.slow
@pytest.mark.parametrize("cause", BAD_FILES)
def test_open_checkpoint_bad_file_names_cause(bad_file_messages, cause):
    assert cause in bad_file_messages[cause]


def test_open_checkpoint_wrong_path_names_remedy():
    Path("run").mkdir()
    Path("run/last.ckpt").touch()
    assert "no such file" in get_open_result("absent.ckpt")
    assert "such as last.ckpt" in get_open_result("run")
    message = get_open_result("nowhere://user:hunter2@host/a.ckpt")
    assert "Check the URL" in message and "hunter2" not in message


@pytest.mark.slow
def test_open_checkpoint_fuzzed_files_need_no_torch():
    for outcomes in json.loads(
        run_python("-m", "tests.checkpoint.reader.fuzzing", 600, *save_samples()).stdout
    ):
        assert outcomes["read"] > 0 and outcomes["rejected"] > 100


@pytest.mark.slow
def test_tensor_reader_fuzzed_files_raise_only_checkpoint_error():
    def read_tensors(file):
        for key, value in file.contents.items():
            with translate_read_errors(file.name):
                ValueRestorer(TensorReader(file)).restore_value(
                    None if key == "hyper_parameters" else value, ()
                )

    for path in save_samples():
        assert fuzz_file(Path(path), 300, use_file=read_tensors)["read"] > 0


def test_read_checkpoint_sharded_directory_has_single_file_layout():
    save_samples()
    torch.save({"epoch": 3}, "sharded/meta.pt")
    read = read_checkpoint("sharded")
    assert (read["epoch"], read["optimizer_states"]) == (3, [{"groups": [{"lr": 0.1}]}])
    torch.testing.assert_close(read["state_dict"], torch.nn.BatchNorm1d(2).state_dict())


def test_open_checkpoint_fsdp_model_key_becomes_state_dict():
    dcp.save({"model": {"a.weight": torch.ones(2)}}, checkpoint_id="sharded", no_dist=True)
    assert read_contents("sharded")["state_dict"]["a.weight"].shape == (2,)


def test_open_checkpoint_missing_or_external_shard_is_rejected():
    save_samples()
    shutil.move("sharded/__0_0.distcp", "shard.bin")
    assert "'__0_0.distcp' is missing" in get_open_result("sharded")
    index = pickle.loads(Path("sharded/.metadata").read_bytes())
    for storage_info in index.storage_data.values():
        storage_info.relative_path = "../shard.bin"
    Path("sharded/.metadata").write_bytes(pickle.dumps(index))
    assert "'../shard.bin' is missing" in get_open_result("sharded")


def test_open_checkpoint_legacy_format_advises_working_conversion():
    torch.save({"a": torch.ones(1)}, "old.pt", _use_new_zipfile_serialization=False)
    call = re.search(r"torch\.save\(.*, new\)", get_open_result("old.pt"))[0]
    eval(call, {"torch": torch, "old": "old.pt", "new": "new.pt"})
    assert read_contents("new.pt")["a"].shape == (1,)
