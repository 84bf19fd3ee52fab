"""Fine-tune distilgpt2 with LoRA, and reload it in a new process. Needs transformers, peft and a download.

python -m examples.lora
"""

import subprocess
import sys

import lightning as L
import torch
from torch.utils.data import DataLoader

import lightning_cfg as lc
from examples.names import load_cldr_names

PROMPT = "In Norwegian, a country is called"


class LanguageModel(L.LightningModule):
    def __init__(self, net, tokenizer):
        super().__init__()
        self.net = net
        self.tokenizer = tokenizer

    def training_step(self, sentences, batch_idx):
        batch = self.tokenizer(sentences, padding=True, return_tensors="pt").to(self.device)
        return self.net(**batch, labels=batch.input_ids.masked_fill(batch.attention_mask == 0, -100)).loss

    def configure_optimizers(self):
        return torch.optim.AdamW((p for p in self.parameters() if p.requires_grad), lr=2e-3)

    def generate_sample(self):
        prompt = self.tokenizer(PROMPT, return_tensors="pt")
        tokens = self.eval().net.generate(**prompt, max_new_tokens=8)
        checksum = self.net(**prompt).logits.double().sum().item()
        return f"{self.tokenizer.decode(tokens[0])!r} (logits sum to {checksum})"


def train_model():
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, AutoTokenizer

    L.seed_everything(0)
    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    tokenizer.pad_token = tokenizer.eos_token
    model = LanguageModel(AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"), tokenizer)
    # No constructor argument records this modification.
    model.net = get_peft_model(model.net, LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True)).train()

    cfg = {"checkpoint": {"dir": "runs/lora", "if_exists": "archive", "save_best": False}}
    trainer = L.Trainer(
        devices=1, max_steps=8, logger=False, enable_model_summary=False, callbacks=lc.default_callbacks(cfg)
    )
    trainer.fit(model, DataLoader([f"{PROMPT} {name}." for name in load_cldr_names("no")], 4, shuffle=True))
    print("Trained: ", model.cpu().generate_sample(), flush=True)
    return trainer.checkpoint_callback.last_model_path


if __name__ == "__main__":
    if checkpoint := sys.argv[1:]:
        print("Reloaded:", lc.load(*checkpoint).generate_sample())  # The tokenizer too, with no network.
    else:
        subprocess.run([sys.executable, "-m", "examples.lora", train_model()], check=True)
