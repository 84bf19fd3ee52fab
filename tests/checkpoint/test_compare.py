from torch import nn

import lightning_cfg as lc
from tests.loading.support import fit_and_save
from tests.reload.models import Hooked
from tests.support import Regressor


def test_diff_hook_keys_are_ignored():
    for path, count in (("a.ckpt", 1), ("b.ckpt", 2)):
        model = Regressor(nn.Sequential(Hooked(), nn.Linear(4, 8)))
        model.num_hooks = count
        fit_and_save(model, path)
    assert list(map(str, lc.diff("a.ckpt", "b.ckpt"))) == ["num_hooks: 1 -> 2"]


def test_diff_repeated_change_is_grouped():
    def build_model(p):
        blocks = (nn.Sequential(nn.Linear(8, 8), nn.Dropout(p)) for _ in range(6))
        return Regressor(nn.Sequential(nn.Linear(4, 8), *blocks))

    fit_and_save(build_model(0.1), "a.ckpt", [lc.Snapshot({"lr": 1, "token": "old"})])
    changed = build_model(0.2)
    changed.head = nn.Linear(8, 1, bias=False)
    changed.backbone[0].weight.requires_grad = False
    fit_and_save(changed, "b.ckpt", [lc.Snapshot({"lr": 2, "token": "new"})])
    assert list(map(str, lc.diff("a.ckpt", "b.ckpt"))) == [
        "lr: 1 -> 2",
        "head.bias: float32[1] trainable -> null",
        "backbone.0.weight: trainable -> frozen",
        "backbone.{1-6}.1.p: 0.1 -> 0.2",
    ]
