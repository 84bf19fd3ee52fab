# Settings shared by pretraining and fine-tuning.
seed_everything: 7
root: runs/names

model:
  class_path: examples.names.NameModel
  init_args:
    backbone:
      class_path: examples.names.CharBackbone
      init_args: {width: 96, depth: 2}
    lr: 5e-3

data:
  class_path: examples.names.NameData
  init_args:
    batch_size: 64

trainer:
  devices: 1
  logger: false
  enable_model_summary: false
  enable_progress_bar: false

checkpoint:
  dir: ${root}/${corpus}
  filename: ${corpus}-{epoch}
  monitor: val_loss
  if_exists: archive  # A second run archives the first.
