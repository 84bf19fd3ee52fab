"""Time each command as a process, against importing torch and against an empty Python program."""

import compileall
import contextlib
import io
import os
import tempfile
from pathlib import Path

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader

import lightning_cfg as lc
from benchmarks.measure import measure_process, print_comparison

CONFIG = "model: {lr: 0.001, width: 8}\nlanguage: de\ncheckpoint: {dir: 'runs/${language}'}\n"
COMPARE_WITH_TORCH = """
import torch
a, b = (torch.load(f"{name}/last.ckpt", mmap=True)["state_dict"] for name in ("large", "large-moved"))
print([((b[key] - old).norm() / old.norm(), (b[key] - old).abs().max()) for key, old in a.items()])
"""
EXPORT_WITH_TORCH = """
import safetensors.torch, torch
safetensors.torch.save_file(torch.load("large/last.ckpt", mmap=True)["state_dict"], "peer.safetensors")
"""
LIST_WITH_TORCH = """
import glob, torch
print([torch.load(path, mmap=True)["global_step"] for path in glob.glob("sweep/*/last.ckpt")])
"""
READ_BOTH = """
chunk = bytearray(1 << 20)
for name in ("large", "large-moved"):
    with open(f"{name}/last.ckpt", "rb", buffering=0) as file:
        while file.readinto(chunk): pass
"""
SYNCED_COPY = """
import os, shutil
shutil.copyfile("large/last.ckpt", "floor.partial")
os.fsync(os.open("floor.partial", os.O_RDONLY))
os.replace("floor.partial", "floor.bin")
"""
# The floor for `show`: zipfile and pickle alone, without validation or output.
UNPICKLE = """
import gc, os, pickle, zipfile
gc.disable()
class Bare(pickle.Unpickler):
    persistent_load = staticmethod(len)
    def find_class(self, module, name): return (lambda *args: None) if name != "OrderedDict" else Table
class Table(dict): pass
archive = zipfile.ZipFile("100000/last.ckpt")
Bare(archive.open(archive.namelist()[0])).load()
os._exit(0)
"""


class Model(L.LightningModule):
    def __init__(self, blocks, width, layers=4):
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(*(nn.Linear(width, width) for _ in range(layers))) for _ in range(blocks)
        )

    def training_step(self, batch):
        raise NotImplementedError

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def save_run(name, model):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_model_summary": False}
    trainer = L.Trainer(callbacks=[lc.Snapshot("a.yaml")], max_epochs=0, accelerator="cpu", **quiet)
    with contextlib.redirect_stdout(io.StringIO()):
        trainer.fit(model, DataLoader([0]))
    trainer.save_checkpoint(f"{name}/last.ckpt", weights_only=False)


def create_inputs():
    Path("base.yaml").write_text(CONFIG)
    Path("a.yaml").write_text("extends: base.yaml\n")
    for name, shape in {"small": (3, 8), "large": (48, 1024), "many": (500, 2)}.items():
        save_run(name, Model(*shape))
        save_run(f"{name}-moved", Model(*shape))
    for tensors in (10_000, 100_000):
        save_run(str(tensors), Model(tensors // 8, 2))
    checkpoint = torch.load("small/last.ckpt")
    for index in range(1000):
        checkpoint["lightning_cfg"]["config"]["model"]["lr"] = index / 1e4
        Path(f"sweep/{index}").mkdir(parents=True)
        torch.save(checkpoint, f"sweep/{index}/last.ckpt")


def main():
    create_inputs()
    compileall.compile_dir(Path(lc.__file__).parent, quiet=1)  # As installing the package does.
    empty_program, torch_import = (
        measure_process("-c", "pass"),
        {"import torch": measure_process("-c", "import torch")},
    )
    metadata_commands = {
        "show, small": "show small",
        "show, 800 MB": "show large",
        "show, 4,000 tensors": "show many",
        "show, 10,000 tensors": "show 10000",
        "diff, small": "diff small small-moved",
        "diff, 800 MB": "diff large large-moved",
        "diff, 4,000 tensors": "diff many many-moved",
        "ls, one run of 800 MB": "ls large",
        "resolve": "resolve a.yaml --explain",
        "set": "set base.yaml model.lr 0.002",
        "report, 800 MB": "report large large-moved",
    }
    for case, command in metadata_commands.items():
        print_comparison(case, measure_command(command), torch_import, empty_program)
    print_comparison(
        "show, 100,000 tensors",
        measure_command("show 100000", 2),
        torch_import,
        measure_process("-c", UNPICKLE),
    )
    streaming_commands = [
        ("ls, 1,000 runs", "ls sweep", LIST_WITH_TORCH, "pass"),
        ("diff --weights, 800 MB", "diff large large-moved --weights", COMPARE_WITH_TORCH, READ_BOTH),
        (
            "export safetensors, 800 MB",
            "export large -o a.safetensors --force",
            EXPORT_WITH_TORCH,
            SYNCED_COPY,
        ),
    ]
    for case, command, script, floor in streaming_commands:
        peers = {"a torch script": measure_process("-c", script, repeat=2)}
        print_comparison(case, measure_command(command, 2), peers, measure_process("-c", floor, repeat=2))


def measure_command(command, repeat=3):
    return measure_process("-m", "lightning_cfg", *command.split(), repeat=repeat)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        main()
