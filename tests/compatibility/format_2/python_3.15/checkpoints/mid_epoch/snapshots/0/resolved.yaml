model:
  lr: 0.05
tracking:
  api_key: <redacted>
