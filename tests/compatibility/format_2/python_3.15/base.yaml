model: {lr: 0.05}
tracking: {api_key: example-key-0123456789}
