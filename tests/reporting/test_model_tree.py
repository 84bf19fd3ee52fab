from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import lightning_cfg as lc
from lightning_cfg.reporting.model_tree import build_model_tree
from tests.reporting.example_runs import save_run
from tests.support import Regressor


def make_layer_strategy():
    leaves = st.sampled_from(["linear", "frozen", "norm", "again", "tied"])
    return st.recursive(
        leaves, lambda inner: st.tuples(st.booleans(), st.lists(inner, max_size=3)), max_leaves=8
    )


@given(make_layer_strategy())
@settings(max_examples=25)
def test_build_model_tree_counts_equal_live_model(layout):
    model = Regressor()

    def build_module(part):
        if isinstance(part, tuple):
            container, members = nn.Module(), [build_module(member) for member in part[1]]
            container.members = nn.ModuleList(members) if part[0] else members
            return container
        layer = {"norm": nn.BatchNorm1d(3), "again": model.backbone}.get(part, nn.Linear(8, 1))
        if part == "tied":
            layer.weight = model.head.weight
        return layer.requires_grad_(False) if part == "frozen" else layer

    model.extra = build_module(layout)
    tree, counts = build_model_tree(lc.read_snapshot(save_run("a.ckpt", model))), lc.count_params(model)
    assert (tree.root.total, tree.root.trainable, tree.format_totals()) == (
        counts.total,
        counts.trainable,
        str(counts),
    )
