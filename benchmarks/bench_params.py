"""Counting, auditing and freezing, against ModelSummary, torchinfo and BaseFinetuning."""

import contextlib
import io
import logging
import time
import warnings

import lightning as L
import torch
import torchinfo
import transformers
from lightning.pytorch.callbacks import BaseFinetuning
from lightning.pytorch.utilities.model_summary import ModelSummary
from torch import nn

import lightning_cfg as lc
from benchmarks.measure import measure_best_time, print_comparison
from lightning_cfg.freezing.lr_scaling import LearningRateScaler

STEPS = 300


class Block(nn.Module):
    """Nine modules and twelve parameters."""

    def __init__(self, norm):
        super().__init__()
        self.norm1, self.norm2 = norm(4), norm(4)
        self.qkv, self.out = nn.Linear(4, 4), nn.Linear(4, 4)
        self.mlp = nn.Sequential(nn.Linear(4, 4), nn.GELU(), nn.Linear(4, 4))


class Expert(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gate, self.up, self.down = (nn.Linear(width, width, bias=False) for _ in range(3))
        self.act = nn.SiLU()


def make_blocks(count, norm=nn.LayerNorm):
    return nn.Sequential(*(Block(norm) for _ in range(count)))


def make_experts(layers, width):
    return nn.ModuleList(nn.ModuleList(Expert(width) for _ in range(256)) for _ in range(layers))


def iter_library_models():
    """Yield models with the published depth and a small width. BERT and T5 have tied weights."""
    sizes = {"vocab_size": 64, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    t5 = transformers.T5Config(vocab_size=64, d_model=8, d_kv=4, d_ff=8, num_heads=2, num_layers=24)
    yield transformers.BertForMaskedLM(transformers.BertConfig(num_hidden_layers=12, **sizes))
    yield transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=80, **sizes))
    yield transformers.T5ForConditionalGeneration(t5)
    yield transformers.ResNetModel(transformers.ResNetConfig(hidden_sizes=[8] * 4, depths=[3, 8, 36, 3]))


class Model(L.LightningModule):
    """A step gives every parameter a gradient, whatever the body is."""

    def __init__(self, body):
        super().__init__()
        self.body = body
        self.head = nn.Linear(4, 1)

    def training_step(self, batch, batch_idx):
        self.step_time = time.perf_counter()
        return torch.stack([parameter.sum() for parameter in self.parameters()]).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-4)


def instrument_hooks(callback):
    """Make each hook that Lightning calls on the callback add its time to the returned list."""
    durations = []

    def wrap_hook(hook):
        def call_hook(*args, **kwargs):
            start = time.perf_counter()
            hook(*args, **kwargs)
            durations.append((args[0].global_step, time.perf_counter() - start))

        return call_hook

    for name in vars(L.Callback):
        if name.startswith("on_") or name in ("setup", "teardown"):
            setattr(callback, name, wrap_hook(getattr(callback, name)))
    return durations


def run_fit(model, callback, steps, other_callbacks=()):
    """Return the step and the duration of each call of the callback's hooks."""
    durations = instrument_hooks(callback)
    options = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = L.Trainer(
        accelerator="cpu",
        max_epochs=1,
        callbacks=[*other_callbacks, callback],
        enable_checkpointing=False,
        **options,
    )
    with contextlib.redirect_stdout(io.StringIO()):
        trainer.fit(model, torch.utils.data.DataLoader(torch.randn(2 * steps, 4), batch_size=2))
    return durations


def format_size(model):
    return f"{len(list(model.modules())):,} modules"


def compare_counting(body, name, repeat):
    model = Model(body)
    case = f"{name}, {format_size(model)}"
    peers = {"ModelSummary": measure_best_time(lambda: str(ModelSummary(model, max_depth=-1)), repeat)}
    if repeat > 1:  # On the largest models it is the slower peer by far.
        peers["torchinfo"] = measure_best_time(
            lambda: str(torchinfo.summary(model, depth=10, verbose=0)), repeat
        )
    floor = measure_best_time(lambda: sum(parameter.numel() for parameter in model.parameters()), repeat)
    print_comparison(
        f"count_params, {case}", measure_best_time(lambda: lc.count_params(model), 3), peers, floor
    )
    audit = min(sum(seconds for _, seconds in run_fit(model, lc.ParamAudit(), 1)) for _ in range(repeat))
    print_comparison(f"ParamAudit over a fit, {case}", audit, peers, floor)
    compare_freezing(model, case, repeat)


def compare_freezing(model, case, repeat):
    body = model.body
    cycle = measure_best_time(lambda: (lc.freeze(model, "body"), lc.unfreeze(model, "body")), 3)
    floor = measure_best_time(lambda: body.requires_grad_(False).requires_grad_(True), repeat)
    peer = measure_best_time(
        lambda: (BaseFinetuning.freeze(body, False), BaseFinetuning.make_trainable(body)), 3
    )
    print_comparison(f"freeze and unfreeze, {case}", cycle, {"BaseFinetuning": peer}, floor)


def measure_selectors(model):
    floor = measure_best_time(lambda: list(model.named_parameters()), 2)
    for selector in ("body[-2:]", "*.bias", "class:LayerNorm", r"re:.*\.mlp\.[02]"):
        seconds = measure_best_time(lambda selector=selector: lc.count_params(model, selector), 2)
        print_comparison(f"count {selector}, {format_size(model)}", seconds, {}, floor)


class Finetuning(BaseFinetuning):
    def freeze_before_training(self, pl_module):
        self.freeze(pl_module.body, train_bn=False)

    def finetune_function(self, pl_module, epoch, optimizer):
        pass


def compare_fit_start(model):
    def measure_until_first_step(callback):
        lc.unfreeze(model, force=True)
        start = time.perf_counter()
        run_fit(model, callback, 1)
        return model.step_time - start

    factories = lambda: lc.Freeze("body", [{"epoch": 2}]), Finetuning, L.Callback
    ours, peer, floor = (min(measure_until_first_step(make()) for _ in range(2)) for make in factories)
    print_comparison(f"fit start with Freeze, {format_size(model)}", ours, {"BaseFinetuning": peer}, floor)


def compare_step_hooks(case, callback, norm=nn.LayerNorm):
    """Compare with an empty callback in the same fit. Another one runs first, to warm the caches."""

    def compute_median(durations):
        steps = [0.0] * (STEPS + 1)
        for step, seconds in durations:
            steps[step] += seconds
        return sorted(steps)[STEPS // 2]

    other_callbacks = L.Callback(), L.Callback()
    _, empty = map(instrument_hooks, other_callbacks)
    ours = run_fit(Model(make_blocks(10, norm)), callback, STEPS, other_callbacks)
    print_comparison(f"hooks of a later step, {case}", compute_median(ours), {}, compute_median(empty))


def measure_scaled_step():
    """``lr_scale`` works inside the optimizer's step, which no callback hook covers."""
    model = Model(make_blocks(10))
    model.training_step(torch.ones(2, 4), 0).backward()
    optimizer = torch.optim.AdamW(model.parameters())
    plain = measure_best_time(optimizer.step, 15)
    LearningRateScaler(optimizer, {id(parameter): 0.1 for parameter in model.body.parameters()})
    print_comparison(
        "AdamW step with lr_scale, 122 tensors", measure_best_time(optimizer.step, 15), {}, plain
    )


def main():
    warnings.simplefilter("ignore")
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    torch.set_num_threads(1)
    for count, repeat in ((10, 5), (1000, 2)):
        compare_counting(make_blocks(count), "blocks", repeat)
    for body in iter_library_models():
        compare_counting(body, body.config.model_type, 2)
    compare_counting(make_experts(4, 2), "experts", 2)
    compare_counting(make_experts(40, 2), "experts", 1)
    large = Model(make_blocks(1000))
    measure_selectors(large)
    compare_fit_start(large)
    del large
    compare_step_hooks("ParamAudit", lc.ParamAudit())
    compare_step_hooks("Freeze by epoch", lc.Freeze("body[:8]", [{"epoch": 2}]))
    compare_step_hooks("Freeze by step", lc.Freeze("body[:8]", [{"step": 10 * STEPS}]))
    compare_step_hooks(
        "Freeze by step, 16 BatchNorm", lc.Freeze("body[:8]", [{"step": 10 * STEPS}]), nn.BatchNorm1d
    )
    measure_scaled_step()


if __name__ == "__main__":
    main()
