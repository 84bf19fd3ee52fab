model.lr: base.yaml:1
tracking.api_key: base.yaml:2
