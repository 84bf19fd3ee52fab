model:
  lr: 0.05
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
resume:
  accept:
  - lr
corpus: multi_de-fr
