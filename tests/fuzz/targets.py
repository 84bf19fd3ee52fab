"""The fuzz targets. Each mutates a valid input of one reader, and yields the calls that read it."""

import contextlib
import copy
import functools
import io
import json
import shutil
import typing
from pathlib import Path

import numpy
import torch
import yaml
from torch import nn

import lightning_cfg as lc
from lightning_cfg.checkpoint.tensor_store import write_full_checkpoint
from lightning_cfg.cli.program import main
from lightning_cfg.config.dialect import parse_yaml
from lightning_cfg.config.nodes import is_same_data
from lightning_cfg.graph.redaction.objects import redact_object
from lightning_cfg.graph.redaction.redactor import Redactor, redact_secrets
from lightning_cfg.graph.trust.call_costs import get_cost_check
from lightning_cfg.reflection import allowlist
from lightning_cfg.reflection.blobs import encode_blob
from lightning_cfg.reflection.stored_names import resolve_name
from tests.checkpoint.reader.fuzzing import corrupt_archive, make_archive, mutate_bytes, read_members
from tests.fuzz.mutations import SPECIAL_VALUES, TEXT_FRAGMENTS, mutate_data, mutate_text
from tests.graph.redaction.examples import CREDENTIAL_FORMS
from tests.graph.trust import documents
from tests.support import Regressor, make_loader, make_trainer

PARENT = """\
language: en  # Two letters.
b: lr
defaults: &a {lr: 1e-3, betas: [0.9, "${model.lr}"]}
model:
  <<: *a
  note: |
    two
    lines
data: {class_path: my.Data, init_args: {root: '${oc.env:NO_SUCH_VARIABLE,data}/${language}'}}
checkpoint:
  dir: runs/${language}/${model.${b}}
  save_best: yes
"""
CHILD = """\
extends: [parent.yaml]
pretrain_languages: [no, de]
pool_names: {pool: pretrain_languages, member: language}
a: ${model}
model:
  betas+: 0.5
  twice: ${.lr}-\\${kept}-{epoch}
languages:
  no: {target_lang: no}
"""
OVERRIDES = [
    "model.lr=3e-4",
    "a.betas[-1]={x: 1}",
    "model.betas+=[1]",
    'data["x.y"]=${corpus}',
    "language=no",
]
KEYS = ["model.note", "model.lr", "defaults.betas.0", "checkpoint.dir", "data.init_args.root", "language"]
SELECTORS = ["backbone[-2:]", "*.bias", r"re:backbone\.(\d)+\..*", "backbone & class:Linear", "not head"]


def run_command(*words):
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        assert main(words) in (0, 1, 2)


def make_model():
    layers = [nn.Linear(4, 8), nn.BatchNorm1d(8), *(nn.Linear(8, 8) for _ in range(3)), nn.Dropout()]
    built = Regressor(nn.Sequential(*layers))
    built.backbone[3].weight = built.backbone[2].weight
    built.extra = {"same": layers[0], "values": ({1}, torch.relu, Path("a"), b"x", torch.ones(2))}
    built.act = functools.partial(nn.functional.softmax, dim=0)
    built.modern = (frozendict(a=1), list[int] | None, typing.Literal["a"], numpy.arange(3))
    built.register_buffer("mask", torch.ones(3), persistent=False)
    return built


def _write_text(name, text):
    Path(name).write_bytes(text.encode(errors="surrogatepass"))


def fuzz_configs(rng):
    texts = [PARENT, CHILD, rng.choice(OVERRIDES)]
    mutated_index = rng.choice([0, 0, 1, 1, 2])
    texts[mutated_index] = mutate_text(texts[mutated_index], rng)
    _write_text("parent.yaml", texts[0])
    _write_text("child.yaml", texts[1])
    options = {"overrides": texts[2:], "unresolved": rng.choice(["error", "keep"])}
    yield lambda: lc.checkpoint_dir(lc.load_yaml("child.yaml", **options))
    yield lambda: str(lc.explain("child.yaml", "de", **options))
    flags = rng.choice([[], ["--json"], ["--explain"], ["--explain", "--json"], ["--keep-unresolved"]])
    yield lambda: run_command("resolve", "child.yaml", texts[2], *flags)
    yield lambda: run_command("diff", "parent.yaml", "child.yaml", *rng.choice([[], ["--json"]]))


def fuzz_mappings(rng):
    cfg = mutate_data(parse_yaml(PARENT + "pretrain_languages: [de, en]", "parent"), rng)
    for read in (lc.resolve_placeholders, lc.checkpoint_dir, lc.pool_key, lc.save_best_enabled):
        yield functools.partial(read, cfg)


def fuzz_edits(rng):
    text, key = mutate_text(PARENT, rng), rng.choice(KEYS)
    key = mutate_text(key, rng) if rng.random() < 0.1 else key
    value = rng.choice([rng.choice(SPECIAL_VALUES), mutate_text(rng.choice(TEXT_FRAGMENTS), rng)])
    _write_text("edited.yaml", text)

    def edit_file():
        if lc.update_yaml_scalar("edited.yaml", key, value) and key in KEYS:
            found = parse_yaml(Path("edited.yaml").read_bytes(), "edited")
            found = lc.cfg_get(found, *(int(step) if step == "0" else step for step in key.split(".")))
            assert is_same_data(found, value)

    yield edit_file
    word = mutate_text("1", rng)
    yield lambda: run_command("set", "edited.yaml", key, word)


def fuzz_selectors(rng):
    terms = [mutate_text(rng.choice(SELECTORS), rng), *rng.sample(SELECTORS, rng.randrange(2))]
    yield lambda: lc.freeze(make_model(), terms)


def fuzz_schedules(rng):
    stages = [{"epoch": 1, "match": ["backbone[-3:]"], "lr_scale": 0.1}, {"step": 2, "force": True}]
    cfg = mutate_data({"freeze": {"match": "backbone", "unfreeze": stages}}, rng)
    yield lambda: lc.default_callbacks(cfg)


@functools.cache
def _make_document():
    calls = {
        "layer": {"class_path": "torch.nn.Linear", "init_args": {"in_features": 2, "out_features": 2}},
        "later": {"_target_": "torch.nn.Dropout", "_partial_": True, "p": 0.5},
    }
    return {**calls, "model": yaml.safe_load(lc.to_yaml(make_model()))}


def fuzz_documents(rng):
    data = mutate_data(copy.deepcopy(_make_document()), rng)
    yield lambda: lc.instantiate(data)
    text = mutate_text(rng.choice([json.dumps, yaml.safe_dump])(_make_document()), rng)
    yield lambda: lc.from_yaml(text)


@functools.cache
def _list_allowlisted_names():
    """Return every allowlisted name, with those that a file may call repeated."""
    modules = (
        nn,
        nn.functional,
        nn.init,
        torch.optim,
        torch.optim.lr_scheduler,
        torch.optim.swa_utils,
        numpy,
    )
    names = [
        *sorted(allowlist.ALLOWLIST),
        *(f"{module.__name__}.{name}" for module in modules for name in vars(module)),
    ]
    allowlisted = [name for name in names if allowlist.is_allowlisted(resolve_name(name))]
    return (
        allowlisted
        + [name for name in allowlisted if name in allowlist.ALLOWLIST and get_cost_check(resolve_name(name))]
        * 8
    )


def _make_argument(rng, depth):
    argument_kind = rng.randrange(10 if depth else 6)
    if argument_kind < 3:
        return rng.choice([0, 1, 2, 3, 0.5, True, None, 10**5, documents.HUGE, -documents.HUGE, 10**400])
    if argument_kind < 5:
        return rng.choice(["x", "same", "1e10000000", "U1000000000", "float32", "1/3", "cpu"])
    if argument_kind == 5:
        tensor = {"_tensor_": f"float32[{rng.choice([2, documents.HUGE])}] trainable"}
        return rng.choice(
            [
                documents.RANGE,
                documents.SUM,
                tensor,
                documents.make_module(),
                documents.make_symbol("builtins.bytes"),
            ]
        )
    return (
        [_make_argument(rng, depth - 1) for _ in range(rng.randrange(3))]
        if argument_kind < 8
        else _make_call(rng, depth - 1)
    )


def _make_call(rng, depth):
    arguments = [_make_argument(rng, depth) for _ in range(rng.choice([1, 1, 2, 2, 3, 4, 6]))]
    return documents.make_call(rng.choice(_list_allowlisted_names()), *arguments)


def fuzz_calls(rng):
    """Allowlisted calls with expensive arguments, and mutations of the expensive documents."""
    mutated = mutate_data(copy.deepcopy(rng.choice(list(documents.EXPENSIVE_DOCUMENTS.values()))[0]), rng)
    for document in (_make_call(rng, 2), _make_call(rng, 1), mutated):
        yield functools.partial(lc.instantiate, document)


@functools.cache
def _make_checkpoint():
    _write_text("run.yaml", PARENT + "  monitor: val_loss\n")
    callbacks = lc.Snapshot("run.yaml"), lc.PoolCheckpoint("run.yaml", dirpath="good"), lc.ResumeGuard()
    make_trainer(*callbacks).fit(make_model(), make_loader(), make_loader())
    saved = torch.load("good/last.ckpt", weights_only=True)
    del saved["optimizer_states"], saved["loops"], saved["lightning_cfg"]["resume"]
    return {**saved, "hyper_parameters": {"sizes": [1, 2], "inner": {"api_key": "abcdefgh"}}}


def _clear_directory():
    shutil.rmtree("bad", ignore_errors=True)
    Path("bad").mkdir()


def fuzz_records(rng):
    """A valid archive in which one of the package's sections, or the rest of the checkpoint, is mutated."""
    saved = copy.deepcopy(_make_checkpoint())
    entry = saved.pop("lightning_cfg")
    name = rng.choice([*entry, "graph", "graph", "graph", "recipe", None, None])
    if name is None:
        mutate_data(saved, rng)
    elif name in ("graph", "recipe"):
        document = mutate_data(json.loads(entry[name]), rng)
        with contextlib.suppress(TypeError, ValueError):  # JSON cannot hold every value.
            entry[name] = json.dumps(document)
    else:
        entry.update(mutate_data({name: entry.pop(name)}, rng))
    is_stock = name is None and rng.random() < 0.5
    _clear_directory()
    torch.save(saved if is_stock else {**saved, "lightning_cfg": entry}, "bad/last.ckpt")
    yield from _iter_checkpoint_reads(rng)


def fuzz_files(rng):
    _make_checkpoint()
    _clear_directory()
    Path("bad/last.ckpt").write_bytes(corrupt_archive(Path("good/last.ckpt").read_bytes(), rng))
    yield from _iter_checkpoint_reads(rng)


def fuzz_json_configs(rng):
    text = mutate_text(json.dumps(parse_yaml(PARENT, "parent"), indent=rng.choice([None, 2])), rng)
    _write_text("config.json", text)
    yield lambda: str(lc.explain("config.json"))
    yield lambda: lc.update_yaml_scalar("config.json", rng.choice(KEYS), rng.choice(SPECIAL_VALUES))


def fuzz_blobs(rng):
    value = rng.choice([{"a": 1, (2, "b"): 0.5}, [("a", "b"), None], ("a", 1), "text", b"bytes"])
    content = mutate_bytes(encode_blob(value).numpy().tobytes(), rng)
    head = rng.choice([type(value).__name__] * 3 + ["buffer", "dict", "list"])
    data = {"a": torch.tensor(list(content), dtype=rng.choice([torch.uint8] * 5 + [torch.int64]))}
    yield lambda: lc.from_yaml(f"a: {{_blob_: '{head}[2]'}}", data=data)


def fuzz_secrets(rng):
    """Redaction accepts any data, since it runs on whatever a file or a config holds."""
    forms = rng.sample(list(CREDENTIAL_FORMS.values()), 4)
    data = mutate_data(copy.deepcopy([config for config, _ in forms]), rng)
    yield lambda: redact_secrets(data)
    yield lambda: redact_object(data, Redactor())
    yield lambda: Redactor().redact_command([mutate_text(repr(config), rng) for config, _ in forms])


def _fit_run(directory, max_steps, ckpt_path=None):
    """Train the run that the targets below mutate: incremental, versioned, and stopped within an epoch."""
    settings = {"dir": directory, "incremental": True, "if_exists": "version", "every_n_train_steps": 2}
    model = make_model()
    model.register_buffer("table", torch.arange(2048.0))
    config = {"checkpoint": {**settings, "save_top_k": 0}, "freeze": "backbone[0]"}
    trainer = make_trainer(*lc.default_callbacks(config), max_steps=max_steps)
    with contextlib.redirect_stdout(io.StringIO()):
        trainer.fit(model, make_loader(shuffle=True), ckpt_path=ckpt_path)


@functools.cache
def _make_run():
    _make_checkpoint()
    _clear_directory()
    _fit_run("bad", 2)
    return Path("bad").rename("good_run")


def _copy_run():
    """Copy the run to ``bad``, and return its version directory."""
    run_directory = _make_run()
    _clear_directory()
    shutil.copytree(run_directory, "bad", dirs_exist_ok=True)
    return Path("bad/version_0")


def _mutate_json(content, rng):
    if rng.random() < 0.3:
        return mutate_bytes(content, rng)
    with contextlib.suppress(TypeError, ValueError):  # JSON cannot hold every value.
        return json.dumps(mutate_data(json.loads(content), rng)).encode()
    return b"[]"


def fuzz_tensor_stores(rng):
    """An incremental checkpoint whose manifest, pickle or store entry is mutated."""
    path = _copy_run() / "last.ckpt"
    members = read_members(path.read_bytes())
    match rng.randrange(4):
        case 0:
            entry = rng.choice(sorted(path.parent.glob("tensor_store/*")))
            entry.write_bytes(mutate_bytes(entry.read_bytes(), rng))
        case 1:
            members["incremental.pkl"] = mutate_bytes(members["incremental.pkl"], rng)
        case _:
            members["tensor_store.json"] = _mutate_json(members["tensor_store.json"], rng)
    path.write_bytes(make_archive(members["data.pkl"], members))
    yield lambda: write_full_checkpoint(path, "full.ckpt")
    yield from _iter_checkpoint_reads(rng)


def fuzz_run_files(rng):
    """A run whose status file or version file is mutated."""
    path = _copy_run() / rng.choice([".status.json", ".version.json"])
    # As a running fit of another machine, so that no reader looks up a mutated process id.
    running = {"status": "running", "machine": ""} if "status" in path.name else {}
    path.write_bytes(_mutate_json(json.dumps(json.loads(path.read_bytes()) | running).encode(), rng))
    yield lambda: run_command("ls", "bad", *rng.choice([[], ["--json"]]))
    yield lambda: run_command("show", "bad")
    yield lambda: _fit_run("bad", 3, "last")


def fuzz_resumes(rng):
    """A resume from a checkpoint in which one section that the resume reads is mutated."""
    path = _copy_run() / "last.ckpt"
    write_full_checkpoint(path, "full.ckpt")
    saved = torch.load("full.ckpt", weights_only=True)
    entry = saved["lightning_cfg"]
    name = rng.choice([name for name in entry if name.startswith(("resume", "folder", "frozen"))])
    entry.update(mutate_data({name: entry.pop(name)}, rng))
    torch.save(saved, path)
    yield lambda: _fit_run("bad", 3, "last")


def _iter_checkpoint_reads(rng):
    yield lambda: lc.load("bad")
    yield lambda: lc.load("bad", submodule="backbone", rename={"torch.nn.Dropout": nn.Identity})
    yield lambda: lc.verify_checkpoint("bad")
    yield lambda: lc.load("bad", into=make_model())
    yield lambda: list(map(str, lc.diff("good", lc.read_snapshot("bad"))))
    for commands in (
        ["show bad", "show bad --explain", "show bad --json", "show bad --match *.bias", "verify bad"],
        ["ls .", "ls . --json", "diff bad good", "diff good bad --json", "diff good bad --weights"],
        ["report bad good", "export bad", "export bad --recipe", "export bad --force -o out.safetensors"],
    ):
        yield functools.partial(run_command, *rng.choice(commands).split())


TARGETS = {
    name.removeprefix("fuzz_"): target for name, target in globals().items() if name.startswith("fuzz_")
}
