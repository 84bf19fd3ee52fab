extends: base.yaml

# A pool: ${corpus} becomes multi_da-de-nl-no-sv. Here `no` is Norwegian, not false.
pretrain_languages: [sv, no, da, de, nl]

data:
  init_args:
    languages: ${pretrain_languages}

trainer:
  max_epochs: 5
