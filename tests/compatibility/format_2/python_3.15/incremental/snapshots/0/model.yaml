_module_: tests.compatibility.stored_models.Regressor
_state_:
  prepare_data_per_node: true
  allow_zero_length_dataloader_with_multiple_devices: false
  _log_hyperparams: false
  _dtype: {_target_: torch.float32, _call_: false}
  _example_input_array: null
  _automatic_optimization: true
  _strict_loading: null
  _hparams_name: kwargs
  _hparams:
    _target_: lightning.fabric.utilities.data.AttributeDict
    _items_: {lr: 0.05, output_size: 1, data_path: {_target_: pathlib.Path, _args_: [data/train]}}
    _state_: {}
  _hparams_initial:
    _target_: lightning.fabric.utilities.data.AttributeDict
    _items_: {lr: 0.05, output_size: 1, data_path: {_target_: pathlib.Path, _args_: [data/train]}}
    _state_: {}
  activation: {_target_: torch.nn.functional.leaky_relu, _partial_: true, negative_slope: 0.2}
  cache_path: {_target_: pathlib.Path, _args_: [cache/features]}
  options:
    _target_: tests.compatibility.stored_models.Options
    vocabulary_path: {_target_: pathlib.Path, _args_: [data/vocabulary.txt]}
    reduction: {_target_: tests.compatibility.stored_models.Reduction, _args_: [mean]}
  dataset: {_omitted_: a dataset}
  api_key: {_omitted_: a secret, instead: <redacted>}
_buffers_: {shift: 'float32[4]', table: 'float32[1024]'}
_modules_:
  backbone:
    _module_: torch.nn.Sequential
    _modules_:
      '0':
        _module_: torch.nn.Linear
        _state_: {in_features: 4, out_features: 4}
        _parameters_: {weight: 'float32[4,4] trainable', bias: null}
      '1':
        _module_: torch.nn.BatchNorm1d
        _state_: {num_features: 4, eps: 1.0e-05, momentum: 0.1, affine: true, track_running_stats: true}
        _parameters_: {weight: 'float32[4] trainable', bias: 'float32[4] trainable'}
        _buffers_: {running_mean: 'float32[4]', running_var: 'float32[4]', num_batches_tracked: 'int64[]'}
      '2':
        _module_: tests.compatibility.stored_models.Activations
        _state_:
          first:
            _target_: tests.compatibility.stored_models.Activations.__init__
            _inner_: {name: <lambda>, which: 'source:feb972ca70ccb6d6'}
          second:
            _target_: tests.compatibility.stored_models.Activations.__init__
            _inner_: {name: <lambda>, which: 'source:489c1750b09f3503'}
          closure:
            _target_: tests.compatibility.stored_models.Activations.__init__
            _inner_: {name: <lambda>, which: 'source:ebdcf66364b38cd3', closure: {scale: 0.5}, defaults: {_target_: builtins.tuple,
                _args_: [[1]]}}
          keywords:
            _target_: tests.compatibility.stored_models.Activations.__init__
            _inner_: {name: <lambda>, which: 'source:f1d0a2700132dfac'}
          nested:
            _target_: tests.compatibility.stored_models.Activations.__init__
            _inner_: {name: <lambda>, which: 'source:12bc69a28ed18372'}
          only:
            _target_: tests.compatibility.stored_models.Activations.add_only_lambda
            _inner_: {name: <lambda>, which: 'source:a523327696e6845f'}
      '3': {_module_: torch.nn.Dropout, _state_: {p: 0.1, inplace: false}}
      '4':
        _module_: torch.nn.Linear
        _state_: {in_features: 4, out_features: 4}
        _parameters_: {weight: 'float32[4,4] trainable', bias: 'float32[4] trainable'}
  tied:
    _module_: torch.nn.Linear
    _state_: {in_features: 4, out_features: 4}
    _parameters_: {weight: {_ref_: ..backbone.4.weight}, bias: 'float32[4] trainable'}
  head:
    _module_: torch.nn.Linear
    _state_: {in_features: 4, out_features: 1}
    _parameters_: {weight: 'float32[1,4] trainable', bias: 'float32[1] trainable'}
_non_persistent_: [shift]
