seed: 0
ckpt_path: null

model:
  _target_: examples.hydra_app.train.Model
  network:
    _target_: torch.nn.Linear
    in_features: 4
    out_features: 1
  optimizer:
    _target_: torch.optim.SGD
    _partial_: true
    lr: 0.1

trainer:
  _target_: lightning.Trainer
  accelerator: cpu
  max_epochs: 1
  logger: false
  default_root_dir: ${hydra:runtime.output_dir}
  callbacks:
    - _target_: lightning_cfg.Snapshot
