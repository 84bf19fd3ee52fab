"""Time opening a checkpoint and reading its tensors, against torch.load, safetensors and a plain read."""

import json
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from benchmarks.measure import (
    measure_best_time,
    measure_time_and_memory,
    print_comparison,
    run_in_fresh_process,
)
from lightning_cfg.checkpoint.reader.checkpoint_file import open_checkpoint
from lightning_cfg.checkpoint.reader.tensors import TensorReader


def read_placeholders(path):
    with open_checkpoint(path) as file:
        return file.contents


def read_tensors(path):
    with open_checkpoint(path) as file:
        reader = TensorReader(file)
        reader.prefetch(file.contents.values())
        return {name: reader.read(stored) for name, stored in file.contents.items()}


READERS = {
    "ours": read_tensors,
    "torch.load": torch.load,
    # Its tensors map the file, so they are copied to own their memory as the others' do.
    "safetensors": lambda path: {name: tensor.clone() for name, tensor in load_file(path).items()},
    "floor": lambda path: Path(path).read_bytes(),
}


def measure_reader(reader, path):
    """Return seconds and megabytes, measured in a new process."""
    return min(run_in_fresh_process(__spec__.name, reader, path) for _ in range(2))


def make_gpt2_weights():
    block = [(768, 2304), (768, 768), (768, 3072), (3072, 768), (2304,), (3072,), *[(768,)] * 6]
    return {
        str(index): torch.ones(shape) for index, shape in enumerate([(50257, 768), (1024, 768), *block * 12])
    }


def main():
    with tempfile.TemporaryDirectory() as directory:
        large_path, safetensors_path, many_tensors_path = (
            Path(directory, name) for name in ("large.pt", "large.safetensors", "many.pt")
        )
        torch.save(make_gpt2_weights(), large_path)
        save_file(make_gpt2_weights(), safetensors_path)
        torch.save({str(index): torch.ones(64) for index in range(20_000)}, many_tensors_path)

        for case, path in (("124M parameters", large_path), ("20,000 tensors", many_tensors_path)):
            peer = measure_best_time(lambda path=path: torch.load(path, mmap=True), repeat=3)
            print_comparison(
                f"open, {case}",
                measure_best_time(lambda path=path: read_placeholders(path), repeat=3),
                {"torch mmap": peer},
            )
        for case, path, peer in (
            ("124M parameters", large_path, "torch.load"),
            ("124M parameters, safetensors", safetensors_path, "safetensors"),
            ("20,000 tensors", many_tensors_path, "torch.load"),
        ):
            measured, baseline, floor = (measure_reader(reader, path) for reader in ("ours", peer, "floor"))
            for index, unit in enumerate(("s", "MB")):
                print_comparison(
                    f"read, {case}", measured[index], {peer: baseline[index]}, floor[index], unit
                )


if __name__ == "__main__":
    if len(sys.argv) == 1:
        main()
    else:
        print(json.dumps(measure_time_and_memory(lambda: READERS[sys.argv[1]](sys.argv[2]))))
