"""Train from a LightningCLI.

python -m examples.cli fit --config examples/configs/finetune.yaml --language sv
"""

import lightning_cfg as lc

if __name__ == "__main__":
    lc.ConfigCLI()
