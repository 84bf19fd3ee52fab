model:
  lr: 0.1
tracking:
  api_key: <redacted>
pretrain_languages:
- de
- fr
checkpoint:
  dir: checkpoints/multi_de-fr
  filename: multi_de-fr-{epoch}
  monitor: val_loss
  save_top_k: 2
language: de
corpus: multi_de-fr
