"""The model at this fit's start against the model at the earlier fit's start."""

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import BackboneFinetuning, ModelPruning
from torch import nn
from torch.nn.utils import prune

from lightning_cfg import Freeze, Snapshot, load
from lightning_cfg.errors import ResumeError
from tests.resume.optimizers import make_adamw_factory
from tests.resume.support import (
    LAST_CHECKPOINT,
    StochasticModel,
    get_recorded_changes,
    get_refusal_message,
    get_weights,
    parse_suggested_accept,
    resume_fit,
    run_fit,
    seed_generators,
)


def make_model_with(**modules):
    return StochasticModel(
        edit=lambda model: [setattr(model, name, module) for name, module in modules.items()]
    )


def make_block_model(count, width):
    layers = [nn.Sequential(nn.Linear(8, width), nn.Linear(width, 8)) for _ in range(count)]
    return make_model_with(backbone=nn.Sequential(nn.Linear(4, 8), *layers))


def test_refusal_several_changes_names_every_path():
    run_fit(StochasticModel())
    model = StochasticModel(make_adamw_factory(0.5), outputs=3)
    before = model.backbone[0].weight.clone()
    message = get_refusal_message(model)
    assert "model.head.weight: float32[1,8] trainable -> float32[3,8] trainable" in message
    assert parse_suggested_accept(message) == ["model.head.weight", "model.head.bias", "optimizer.lr"]
    assert model.backbone[0].weight.equal(before)


def test_resume_replaced_activation_is_refused():
    run_fit(StochasticModel())
    model = make_model_with(backbone=nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Dropout(0.3)))
    assert "model.backbone.1: torch.nn.Tanh -> torch.nn.ReLU" in get_refusal_message(model)
    resume_fit(model, accept=["model.backbone.1"])
    resume_fit(model, epochs=3)


def test_resume_changed_head_count_is_refused():
    run_fit(make_model_with(attention=nn.MultiheadAttention(8, 2)))
    assert "model.attention.num_heads: 2 -> 4" in get_refusal_message(
        make_model_with(attention=nn.MultiheadAttention(8, 4))
    )


def test_accept_new_head_reinitializes_only_head():
    saved = get_weights(run_fit(StochasticModel()))
    model = StochasticModel(outputs=3)
    head = model.head.weight.tolist()
    loaded = get_weights(resume_fit(model, accept=["model.head"], epochs=1))
    assert (loaded["head.weight"], loaded["backbone.0.weight"]) == (head, saved["backbone.0.weight"])

    trainer = resume_fit(StochasticModel(outputs=3), accept=["head"])
    state = trainer.optimizers[0].state
    assert [int(state[param]["step"]) for param in trainer.lightning_module.parameters()] == [8, 8, 4, 4]
    assert get_recorded_changes()["model.head.bias"]["accepted"]
    resume_fit(StochasticModel(outputs=3), epochs=3)


@pytest.mark.parametrize(("count", "width"), [(14, 4), (10, 4), (12, 5)])
def test_refusal_repeated_blocks_are_grouped(count, width):
    run_fit(make_block_model(12, 4))
    message = get_refusal_message(make_block_model(count, width))
    assert "model.backbone.{" in message
    assert len(message.splitlines()) < 12
    assert "optimizer" not in message
    assert resume_fit(make_block_model(count, width), accept=parse_suggested_accept(message)).global_step == 8


@pytest.mark.parametrize("compiled_first", [False, True])
def test_resume_compiled_module_is_no_change(compiled_first):
    def make_model(compiled):
        made = StochasticModel()
        if compiled:
            made.head = torch.compile(made.head, backend="eager")
        return made

    with torch.compiler.set_stance("force_eager"):
        saved = list(get_weights(run_fit(make_model(compiled_first))).values())
        assert (
            list(get_weights(resume_fit(make_model(not compiled_first), strict=True, epochs=1)).values())
            == saved
        )


def test_resume_lazy_layers_are_no_change():
    trained = run_fit(make_model_with(head=nn.LazyLinear(1))).lightning_module
    assert resume_fit(make_model_with(head=nn.LazyLinear(1)), strict=True).global_step == 8
    assert resume_fit(trained, strict=True, epochs=3).global_step == 12
    assert "model.head" in get_refusal_message(make_model_with(head=nn.Linear(8, 2)), epochs=4)


class PruneOnce(L.Callback):
    def on_train_batch_end(self, trainer, module, *_):
        if trainer.global_step == 2:
            prune.l1_unstructured(module.head, "weight", 0.5)


def test_resume_pruned_run_is_exact():
    seed_generators(0)
    uninterrupted = get_weights(run_fit(StochasticModel(), PruneOnce(), epochs=3, directory="uninterrupted"))
    seed_generators(0)
    run_fit(StochasticModel(), PruneOnce())
    resume_fit(StochasticModel(), PruneOnce(), strict=True)
    assert get_weights(resume_fit(StochasticModel(), PruneOnce(), strict=True, epochs=3)) == uninterrupted


def test_resume_already_pruned_model_continues():
    trained = run_fit(StochasticModel(), PruneOnce(), Snapshot()).lightning_module
    assert resume_fit(load(LAST_CHECKPOINT, trusted=["tests", "torch"]), Snapshot()).global_step == 8
    assert resume_fit(trained, epochs=3).global_step == 12


def test_resume_model_pruning_callback_continues():
    def make_pruning():
        return ModelPruning("l1_unstructured", amount=0.2, use_lottery_ticket_hypothesis=False)

    run_fit(StochasticModel(), make_pruning())
    assert resume_fit(StochasticModel(), make_pruning()).global_step == 8


def test_strict_new_freeze_schedule_is_refused():
    def make_freeze(epoch=1):
        return Freeze("backbone", unfreeze=[{"epoch": epoch}])

    trained = run_fit(StochasticModel(), make_freeze(), epochs=2).lightning_module
    resume_fit(StochasticModel(), make_freeze(), strict=True, epochs=3)
    resume_fit(trained, make_freeze(), strict=True, epochs=4)
    assert "freeze.unfreeze.0.epoch: 1 -> 9" in get_refusal_message(
        StochasticModel(), make_freeze(9), strict=True, epochs=5
    )


def test_resume_groups_added_by_callback_continues():
    def make_model(lr):
        return StochasticModel(
            lambda parameters: make_adamw_factory(lr)([p for p in parameters if p.requires_grad])
        )

    run_fit(make_model(0.01), BackboneFinetuning(1), epochs=2)
    assert len(resume_fit(make_model(0.01), BackboneFinetuning(1), epochs=3).optimizers[0].param_groups) == 2
    trainer = resume_fit(make_model(0.5), BackboneFinetuning(1), epochs=4, accept=["lr"])
    assert trainer.optimizers[0].param_groups[0]["lr"] == 0.5


def test_resume_plain_tensor_attribute_is_not_structure():
    run_fit(make_model_with(example_input_array=torch.zeros(4, 4)))
    assert (
        resume_fit(make_model_with(example_input_array=torch.zeros(8, 4), cache=torch.zeros(2))).global_step
        == 8
    )


def test_resume_moved_class_is_same_class():
    run_fit(make_model_with(head=type("Head", (nn.Linear,), {"__module__": "old_home"})(8, 1)))
    moved = type("Head", (nn.Linear,), {"__module__": "new_home"})
    assert "model.head.bias" in get_refusal_message(make_model_with(head=moved(8, 2)))
    resume_fit(make_model_with(head=moved(8, 1)), strict=True)
    assert get_recorded_changes()["classes.Head"]["new"] == "new_home.Head"


def test_resume_configure_model_change_is_refused():
    class Late(StochasticModel):
        outputs = 1

        def configure_model(self):
            self.head = nn.Linear(8, self.outputs)

    run_fit(Late())
    resume_fit(Late(), strict=True)
    Late.outputs = 2
    assert "model.head.weight" in get_refusal_message(Late(), epochs=3)


def test_resume_transformer_changes_are_classified():
    transformers = pytest.importorskip("transformers")

    def make_model(layers, dropout):
        sizes = {"vocab_size": 8, "hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 8}
        config = transformers.BertConfig(num_hidden_layers=layers, hidden_dropout_prob=dropout, **sizes)
        return make_model_with(bert=transformers.BertModel(config))

    run_fit(make_model(2, 0.1))
    resume_fit(make_model(2, 0.1), strict=True)
    assert "model.bert.encoder.layer.2: (absent) -> " in get_refusal_message(make_model(3, 0.1), epochs=3)
    resume_fit(make_model(2, 0.2), epochs=3)
    assert get_recorded_changes()["model.bert.encoder.layer.{0-1}.output.dropout.p"]["new"] == 0.2


class OldBlock(nn.Sequential):
    def __init__(self, dropout):
        super().__init__(nn.Linear(8, 1), nn.Dropout(dropout))


class NewBlock(OldBlock):
    pass


def test_refusal_changed_class_lists_differences_below_it():
    run_fit(make_model_with(head=OldBlock(0.1)))
    message = get_refusal_message(make_model_with(head=NewBlock(0.2)), strict=True)
    assert f"model.head: {__name__}.OldBlock -> {__name__}.NewBlock" in message
    assert "model.head.1.p: 0.1 -> 0.2" in message
    assert f'rename={{"{__name__}.OldBlock": "{__name__}.NewBlock"}}' in message


@pytest.mark.parametrize("target", [NewBlock, f"{__name__}.NewBlock"])
def test_resume_renamed_class_is_no_change(target):
    saved = get_weights(run_fit(make_model_with(head=OldBlock(0.1))))
    guard = {"strict": True, "rename": {f"{__name__}.OldBlock": target}}
    with pytest.raises(ResumeError, match=r"model\.head\.1\.p: 0\.1 -> 0\.2"):
        run_fit(make_model_with(head=NewBlock(0.2)), resume=LAST_CHECKPOINT, guard=guard)
    assert (
        get_weights(run_fit(make_model_with(head=NewBlock(0.1)), resume=LAST_CHECKPOINT, guard=guard))
        == saved
    )
