extends: base.yaml
pretrain_languages: [de, fr]
checkpoint:
  dir: checkpoints/${language}
  filename: "${corpus}-{epoch}"
  monitor: val_loss
  save_top_k: 2
