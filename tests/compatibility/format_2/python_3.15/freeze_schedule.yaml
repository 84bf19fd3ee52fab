extends: base.yaml
model: {lr: 0.02, output_size: 2}
checkpoint:
  dir: checkpoints/freeze_schedule
  from_pretrained: checkpoints/multi_de-fr/last.ckpt
  save_best: false
freeze:
  match: [backbone, tied]
  unfreeze:
    - {epoch: 1, match: ["backbone[-1]", tied], lr_scale: 0.5}
    - {epoch: 3}
