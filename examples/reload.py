"""Rebuild a model with no constructor arguments: python -m examples.reload runs/names/no/last.ckpt"""

import sys

import torch

import lightning_cfg as lc
from examples import names  # Importing the classes is all that load() needs.

PREFIXES = ["nor", "sør-", "den dom", "fransk ", "ny-", "øst"]


def compute_logits(model):
    characters, _ = names.NameData.make_dataset(names.load_cldr_names("no")).tensors
    with torch.no_grad():
        return model.cpu().eval()(characters)


def main(checkpoint, expected_logits_path=None):
    model = lc.load(checkpoint).eval()
    print(f"Loaded a {type(model).__name__} with a {type(model.backbone).__name__}. It completes:")
    for prefix in PREFIXES:
        print(f"  {prefix + '...':<12} {model.complete_name(prefix)}")
    if expected_logits_path:
        logits = compute_logits(model)
        if not torch.equal(logits, torch.load(expected_logits_path)):
            sys.exit("Its outputs differ from the trained model's.")
        print(f"All {logits.numel():,} logits equal the trained model's, bit for bit.")


if __name__ == "__main__":
    main(*sys.argv[1:])
