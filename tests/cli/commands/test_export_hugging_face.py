import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import lightning_cfg as lc
from tests.reload.models import Task
from tests.support import assert_equal_tensors, make_trainer, run_python
from tests.zoo.architectures import SPECIAL_TOKENS, make_tokenizer, make_transformer

pytestmark = pytest.mark.slow

BATCH = {"input_ids": torch.tensor([[3, 4, 5]])}
CONSUMER_SCRIPT = """
import sys
sys.modules["lightning_cfg"] = sys.modules["lightning"] = sys.modules["tests"] = None
import peft, torch, transformers
batch = transformers.AutoTokenizer.from_pretrained("full")("a b c", return_tensors="pt")
open_model = transformers.AutoModelForCausalLM.from_pretrained
models = {
    "full": open_model("full"),
    "lora": peft.PeftModel.from_pretrained(open_model("lora/base_model"), "lora"),
}
torch.save({name: model(input_ids=batch["input_ids"]).logits for name, model in models.items()}, "logits.pt")
"""


def make_language_model(family="llama", **settings):
    return make_transformer(family, "AutoModelForCausalLM", **SPECIAL_TOKENS, **settings)


def add_adapter(network, method="Lora", **options):
    import peft

    return peft.get_peft_model(network, getattr(peft, f"{method}Config")(task_type="CAUSAL_LM", **options))


def train_and_save(network, **attributes):
    """Train `network` for two steps, save `a.ckpt`, and return the logits of `BATCH`."""
    model = Task(network.train())
    for name, value in attributes.items():
        setattr(model, name, value)
    trainer = make_trainer(lc.Snapshot(), enable_checkpointing=False)
    trainer.fit(model, torch.utils.data.DataLoader([BATCH] * 2, batch_size=None))
    trainer.save_checkpoint("a.ckpt")
    return network.eval()(**BATCH).logits


@pytest.fixture
def export(program):
    return lambda *options, output="out": program(
        "export", "a.ckpt", "--format", "hf", "-o", output, *options
    )


def open_adapter(directory="out"):
    from peft import AutoPeftModelForCausalLM

    return AutoPeftModelForCausalLM.from_pretrained(directory)


def test_export_hf_outputs_are_equal_without_this_package(export):
    expected = {"full": train_and_save(make_language_model("gpt2"), tokenizer=make_tokenizer())}
    assert export(output="full").status == 0
    expected["lora"] = train_and_save(add_adapter(make_language_model()))
    assert export(output="lora").status == 0
    run_python("-c", CONSUMER_SCRIPT, env={"HF_HUB_OFFLINE": "1"})
    assert_equal_tensors(torch.load("logits.pt"), expected)
    assert len({"lm_head.weight", "transformer.wte.weight"} & set(load_file("full/model.safetensors"))) == 1


def test_export_hf_unchanged_local_base_writes_only_adapter(export):
    base = make_language_model()
    base.save_pretrained("pretrained")
    expected = train_and_save(add_adapter(type(base).from_pretrained("pretrained")))
    assert export().status == 0 and not Path("out/base_model").exists()
    assert json.loads(Path("out/adapter_config.json").read_text())["base_model_name_or_path"] == "pretrained"
    assert_equal_tensors(open_adapter()(**BATCH).logits, expected)


@pytest.mark.parametrize("change", ["unfreeze", "resize", "pissa"])
def test_export_hf_changed_base_is_written_too(export, change):
    base = make_language_model()
    base.save_pretrained("pretrained")
    base = type(base).from_pretrained("pretrained")
    if change == "resize":
        base.resize_token_embeddings(40)
    network = add_adapter(base, init_lora_weights="pissa" if change == "pissa" else True)
    base.model.norm.requires_grad_(change == "unfreeze")
    expected = train_and_save(network)
    result = export()
    assert result.status == 0 and "base_model" in result.err, result.err
    assert_equal_tensors(open_adapter()(**BATCH).logits, expected)


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("Lora", {"use_dora": True, "modules_to_save": ["lm_head"]}),
        ("IA3", {}),
        ("AdaLora", {"total_step": 5}),
        ("PromptTuning", {"num_virtual_tokens": 2}),
        ("PromptEncoder", {"num_virtual_tokens": 2, "encoder_hidden_size": 4}),
    ],
)
def test_export_hf_peft_method_round_trips(export, method, options):
    expected = train_and_save(add_adapter(make_language_model(), method, **options))
    result = export()
    assert result.status == 0, result.err
    assert_equal_tensors(open_adapter()(**BATCH).logits, expected)


def test_export_hf_bfloat16_warns_about_recomputed_buffers(export):
    train_and_save(make_language_model().bfloat16())
    result = export()
    assert result.status == 0 and "warning" in result.err and "inv_freq" in result.err


@pytest.mark.parametrize(
    ("modify", "expected_text"),
    [
        (lambda net: setattr(net, "lm_head", nn.Linear(16, 3, bias=False)), "lm_head.weight: float32[3, 16]"),
        (lambda net: setattr(net.model.layers[0].mlp, "act_fn", nn.ReLU()), "mlp.act_fn: ReLU"),
        (lambda net: setattr(net.model.norm, "variance_epsilon", 0.5), "norm.variance_epsilon: 0.5"),
        (lambda net: net.model.rotary_emb.inv_freq.mul_(2), "rotary_emb.inv_freq"),
    ],
)
def test_export_hf_modified_network_fails_and_writes_nothing(export, modify, expected_text):
    network = make_language_model()
    modify(network)
    train_and_save(network)
    paths = set(Path().iterdir())
    result = export()
    assert result.status == 2 and expected_text in result.err and set(Path().iterdir()) == paths


def test_export_hf_two_networks_requires_submodule(export):
    train_and_save(make_language_model(), teacher=make_language_model("gpt2"))
    result = export()
    assert result.status == 2 and "net, teacher" in result.err and "--submodule" in result.err
    assert "is a Linear" in export("--submodule", "net.lm_head").err
    assert export("--submodule", "teacher").status == 0
    assert json.loads(Path("out/config.json").read_text())["model_type"] == "gpt2"


def test_export_hf_conflicting_tokenizers_requires_preprocessor(export):
    from transformers import ViTImageProcessorPil

    other = make_tokenizer()
    other.add_tokens(["extra"])
    train_and_save(
        make_language_model(), source=make_tokenizer(), target=other, images=ViTImageProcessorPil()
    )
    assert "source and target both write" in export().err
    assert export("--preprocessor", "target", "--preprocessor", "images").status == 0
    assert "extra" in Path("out/tokenizer.json").read_text() and Path("out/preprocessor_config.json").exists()


def test_export_hf_occupied_directory_is_unchanged(export):
    train_and_save(make_language_model())
    Path("out").mkdir()
    Path("out/notes.txt").write_text("kept")
    result = export("--force")
    assert result.status == 2 and "out is not empty" in result.err
    assert [path.name for path in Path("out").iterdir()] == ["notes.txt"]


def test_export_hf_without_network_fails(runs, program):
    assert (
        "no Transformers or PEFT model" in program("export", "runs/base", "--format", "hf", "-o", "out").err
    )
    assert "no model graph" in program("export", "stock/version_0", "--format", "hf", "-o", "out").err


def test_export_hf_untrusted_code_names_trust_flag(export):
    network = make_language_model()
    network.describe = json.dumps
    train_and_save(network)
    result = export()
    assert result.status == 2 and "--trust json.dumps" in result.err
    assert export("--trust", "json.dumps").status == 0


def test_export_hf_named_adapters_get_subdirectories(export):
    from peft import LoraConfig

    network = add_adapter(make_language_model())
    network.add_adapter("second", LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False))
    network.set_adapter("second")
    expected = train_and_save(network)
    result = export()
    assert result.status == 0 and "out/second" in result.err, result.err
    assert_equal_tensors(open_adapter("out/second")(**BATCH).logits, expected)


def test_export_hf_merged_adapter_fails(export):
    network = add_adapter(make_language_model(), init_lora_weights=False)
    network.merge_adapter()
    network.get_base_model().model.norm.requires_grad_()
    train_and_save(network)
    result = export()
    assert result.status == 2 and "merged_adapters: ['default'] -> []" in result.err


def test_export_hf_adapter_named_like_path_fails(export, tmp_path):
    from peft import LoraConfig

    network = add_adapter(make_language_model())
    network.add_adapter(str(tmp_path / "outside"), LoraConfig(task_type="CAUSAL_LM"))
    train_and_save(network)
    assert "is not a valid directory name" in export().err and not Path("outside").exists()
