path: {_target_: pathlib.Path, _args_: [data/train]}
pure_path: {_target_: pathlib.PurePosixPath, _args_: [a/b]}
options:
  _target_: tests.compatibility.stored_models.Options
  vocabulary_path: {_target_: pathlib.Path, _args_: [vocabulary.txt]}
  reduction: {_target_: tests.compatibility.stored_models.Reduction, _args_: [sum]}
range: {_target_: tests.compatibility.stored_models.Range, low: 1, high: 2.5}
containers:
- {_target_: builtins.tuple, _args_: [[1, two]]}
- {_target_: builtins.set, _args_: [[3]]}
- {_target_: builtins.frozenset, _args_: [[4]]}
- {_target_: collections.OrderedDict, _args_: [{a: 1}]}
- _target_: builtins.dict
  _args_: [[[{_target_: builtins.tuple, _args_: [[1, 2]]}, {_target_: lightning_cfg.make.from_base64, _args_: [Ynl0ZXM=]}]]]
date: {_target_: datetime.date.fromisoformat, _args_: ['2020-01-02']}
dtype: {_target_: torch.bfloat16, _call_: false}
scalar: {_target_: numpy.float32, _args_: [1.5]}
large_integer:
  _target_: builtins.int
  _args_: ['0x1000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000',
    16]
