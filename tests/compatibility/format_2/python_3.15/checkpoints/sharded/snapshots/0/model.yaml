_module_: tests.compatibility.stored_models.ShardedRegressor
_state_: {prepare_data_per_node: true, allow_zero_length_dataloader_with_multiple_devices: false, _log_hyperparams: false,
  _dtype: {_target_: torch.float32, _call_: false}, _example_input_array: null, _automatic_optimization: true, _strict_loading: null}
_modules_:
  backbone:
    _module_: torch.nn.Sequential
    _modules_:
      '0':
        _module_: torch.nn.Linear
        _state_: {in_features: 4, out_features: 4}
        _parameters_: {weight: 'float32[4,4] trainable', bias: 'float32[4] trainable'}
      '1':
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
  head:
    _module_: torch.nn.Linear
    _state_: {in_features: 4, out_features: 2}
    _parameters_: {weight: 'float32[2,4] trainable', bias: 'float32[2] trainable'}
