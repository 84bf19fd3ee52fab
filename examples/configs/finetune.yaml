extends: base.yaml

language: no  # Or any other: load_yaml(path, language="sv"), or --language sv.

model:
  init_args:
    lr: 2e-3

data:
  init_args:
    languages:
      - ${language}

trainer:
  max_epochs: 6

checkpoint:
  dir: ${root}/${language}
  from_pretrained: ${root}/multi_da-de-nl-no-sv/last.ckpt

freeze:
  match: backbone
  unfreeze:
    - {epoch: 2, match: backbone, lr_scale: 0.5}
