"""Open corrupted checkpoints under a memory limit. As a script, it takes a round count and paths."""

import io
import json
import random
import resource
import sys
import zipfile
from collections import Counter
from pathlib import Path

from lightning_cfg.checkpoint.reader.checkpoint_file import open_checkpoint
from lightning_cfg.errors import CheckpointError

OPCODES = b"()]}\x85\x86\x87tRbQqhrjsuea0\x81\x92\x93\x94\x8f\x90\x91NKJ\xff\x00\x7f"


def make_archive(pickled, members=(), compression=zipfile.ZIP_STORED):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", compression) as zip_file:
        for name, data in {**dict(members), "data.pkl": pickled}.items():
            zip_file.writestr(f"archive/{name}", data)
    return stream.getvalue()


def read_members(data):
    with zipfile.ZipFile(io.BytesIO(data)) as zip_file:
        return {name.partition("/")[2]: zip_file.read(name) for name in zip_file.namelist()}


def mutate_bytes(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 5])):
        position, other_position = rng.randrange(len(data) + 1), rng.randrange(len(data) + 1)
        edits = [
            (1, rng.randbytes(1)),
            (1, bytes([rng.choice(OPCODES)])),
            (0, bytes([rng.choice(OPCODES)])),
            (1, bytes([rng.randrange(8)])),
            (4, b"\xff\xff\xff\x7f"),
            (rng.randrange(20), b""),
            (0, data[other_position : other_position + rng.randrange(40)]),
        ]
        length, replacement = rng.choice(edits)
        data[position : position + length] = replacement
    return bytes(data)


def corrupt_archive(data, rng):
    """Mostly mutate the pickle and keep its checksum valid, because a mismatch ends the read early."""
    if data.startswith(b"PK") and rng.random() < 0.7:
        members = read_members(data)
        return make_archive(mutate_bytes(members["data.pkl"], rng), members)
    return mutate_bytes(data, rng) if rng.random() < 0.9 else data[: rng.randrange(len(data))]


def get_open_result(path, use_file=lambda file: repr(file.contents)):
    try:
        with open_checkpoint(path) as file:
            use_file(file)
    except CheckpointError as error:
        assert Path(path).name in str(error) and "MemoryError" not in str(error), error
        return str(error)
    return "read"


def fuzz_file(path, round_count, **options):
    target = path / ".metadata" if path.is_dir() else path
    original, rng, outcomes = target.read_bytes(), random.Random(0), Counter()
    for _ in range(round_count):
        target.write_bytes(corrupt_archive(original, rng))
        outcomes["read" if get_open_result(path, **options) == "read" else "rejected"] += 1
    target.write_bytes(original)
    return outcomes


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))
    round_count, paths = int(sys.argv[1]), [Path(path) for path in sys.argv[2:]]
    print(
        json.dumps([fuzz_file(path, round_count) if round_count else get_open_result(path) for path in paths])
    )
    assert "torch" not in sys.modules
