"""A character-level language model of CLDR's names for countries, languages and currencies."""

import random
import unicodedata

import babel
import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

# One alphabet for every language, so that a pretrained backbone fits them all.
ALPHABET = "\n abcdefghijklmnopqrstuvwxyzäåæéöøüß-?"
END, IGNORED, LENGTH = 0, -100, 32


def encode_name(name: str) -> list[int]:
    letters = (c if c in ALPHABET else unicodedata.normalize("NFD", c)[0] for c in name.lower())
    return [ALPHABET.index(c if c in ALPHABET else "?") for c in letters]


def load_cldr_names(language: str) -> list[str]:
    locale = babel.Locale.parse(language)
    names = {*locale.territories.values(), *locale.languages.values(), *locale.currencies.values()}
    return sorted(name for name in names if len(name) < LENGTH and "(" not in name)


class NameData(L.LightningDataModule):
    """A tenth of each language's names is held out, the same tenth in every run."""

    def __init__(self, languages: list[str], batch_size: int = 64):
        super().__init__()
        self.languages = languages
        self.batch_size = batch_size

    def setup(self, stage: str):
        train_names, validation_names = [], []
        for language in self.languages:
            names = load_cldr_names(language)
            random.Random(0).shuffle(names)
            validation_names += names[: len(names) // 10]
            train_names += names[len(names) // 10 :]
        self.train_set, self.val_set = self.make_dataset(train_names), self.make_dataset(validation_names)

    @staticmethod
    def make_dataset(names: list[str]) -> TensorDataset:
        rows = [torch.tensor([END, *encode_name(name), END]) for name in names]
        padded = nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=IGNORED)
        return TensorDataset(padded[:, :-1].clamp(min=END), padded[:, 1:])

    def train_dataloader(self):
        return DataLoader(self.train_set, self.batch_size, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.val_set, 256)


class CharBackbone(nn.Module):
    def __init__(self, width: int = 96, depth: int = 2, dropout: float = 0.1):
        super().__init__()
        self.width = width
        self.embedding = nn.Embedding(len(ALPHABET), width)
        self.layers = nn.ModuleList(nn.LSTM(width, width, batch_first=True) for _ in range(depth))
        self.dropout = nn.Dropout(dropout)
        self.norm = nn.LayerNorm(width)

    def forward(self, characters):
        hidden = self.embedding(characters)
        for layer in self.layers:
            hidden = hidden + self.dropout(layer(hidden)[0])
        return self.norm(hidden)


class NameModel(L.LightningModule):
    """Takes its backbone as an argument and saves no hyperparameters: stock Lightning cannot reload it."""

    def __init__(self, backbone: nn.Module, lr: float = 5e-3):
        super().__init__()
        self.backbone = backbone
        self.head = nn.Linear(backbone.width, len(ALPHABET))
        self.lr = lr

    def forward(self, characters):
        return self.head(self.backbone(characters))

    def compute_loss(self, batch):
        characters, targets = batch
        return nn.functional.cross_entropy(self(characters).transpose(1, 2), targets, ignore_index=IGNORED)

    def training_step(self, batch, batch_idx):
        return self.compute_loss(batch)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.compute_loss(batch), prog_bar=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=self.lr)

    @torch.no_grad()
    def complete_name(self, prefix: str) -> str:
        """Complete ``prefix`` by greedy decoding, one character at a time."""
        characters = [END, *encode_name(prefix)]
        while len(characters) < LENGTH:
            next_index = int(self(torch.tensor([characters], device=self.device))[0, -1].argmax())
            if next_index == END:
                break
            characters.append(next_index)
        return "".join(ALPHABET[index] for index in characters[1:])
