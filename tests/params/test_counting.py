import io
import types

import pytest
import torch
from rich.console import Console
from torch import nn

import lightning_cfg as lc
from lightning_cfg.params.counting import count_scan
from lightning_cfg.params.scan import ModelScan
from lightning_cfg.params.selector import Selector
from lightning_cfg.params.summary_table import format_count, make_summary_table
from lightning_cfg.params.tree import ModelNode, accumulate_counts
from tests.params.models import make_module, make_parameter


def test_count_params_mixed_model_sets_every_field():
    model = make_module(
        a=nn.Linear(2, 3).half(), b=nn.BatchNorm1d(4), own=make_parameter(5), loose=[make_parameter(7)]
    )
    model.a.requires_grad_(False)
    model.register_buffer("again", model.b.running_mean)
    counts = lc.count_params(model)
    assert (counts.total, counts.trainable, counts.frozen, counts.unregistered) == (29, 20, 9, 7)
    assert (counts.bytes, counts.buffers, counts.buffer_bytes) == (98, 9, 40)
    assert counts.by_dtype == {"float32": 20, "float16": 9}
    assert {path: part.total for path, part in counts.by_subtree.items()} == {
        "own": 5,
        "a": 9,
        "b": 8,
        "loose": 7,
    }
    assert lc.count_params(model, depth=2).by_subtree["a.bias"].frozen == 3
    assert (lc.count_params(model, "b").total, lc.count_params(model, "b").buffers) == (8, 9)
    assert str(counts) == "29 total · 20 trainable · 9 frozen · 98 B"
    assert lc.count_params(nn.ReLU()).total == 0


def test_count_params_tied_gpt2_on_meta_counts_once():
    from transformers import GPT2Config, GPT2LMHeadModel

    with torch.device("meta"):
        model = GPT2LMHeadModel(GPT2Config())
    counts = lc.count_params(model)
    assert (counts.total, counts.bytes) == (124_439_808, 4 * 124_439_808)
    assert lc.count_params(model, "lm_head").total == 50257 * 768
    lines = render_table(make_counted_tree(model))
    assert ["│", "└", "0-11", "GPT2Block", "12", "x", "7.09M"] in lines
    assert lines[-1] == ["lm_head", "Linear", "shares", "…wte.weight"]


def test_count_params_lazy_parameters_marks_total_incomplete():
    model = nn.Sequential(nn.Linear(2, 2), nn.LazyLinear(3), nn.LazyBatchNorm1d(affine=False))
    counts = lc.count_params(model)
    assert (counts.total, counts.lazy, counts.complete) == (6, ("1.weight", "1.bias"), False)
    assert str(counts).startswith("at least 6")
    model(torch.ones(2, 2))
    assert (lc.count_params(model).total, lc.count_params(model).complete) == (15, True)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
def test_count_params_quantized_layers_counts_packed_weights():
    from torch.ao import quantization

    model = make_module(linear=nn.Linear(8, 4), lstm=nn.LSTM(4, 4), embed=nn.Embedding(6, 8))
    dynamic = quantization.default_dynamic_qconfig
    settings = {
        nn.Linear: dynamic,
        nn.LSTM: dynamic,
        nn.Embedding: quantization.float_qparams_weight_only_qconfig_4bit,
    }
    counts = lc.count_params(quantization.quantize_dynamic(model, settings))
    assert (counts.total, counts.trainable, counts.unregistered) == (lc.count_params(model).total, 0, 0)
    assert counts.by_subtree["linear"].bytes == 32 + 4 * 4
    assert counts.by_subtree["embed"].bytes == 24


def test_count_params_packed_and_placeholder_counts_logical_size():
    """The attributes are those that bitsandbytes and DeepSpeed set; neither library is needed here."""
    packed = nn.Parameter(torch.zeros(32, 1, dtype=torch.uint8), requires_grad=False)
    packed.quant_state, packed.quant_type = types.SimpleNamespace(shape=torch.Size([8, 8])), "nf4"
    placeholder = nn.Parameter(torch.empty(0))
    placeholder.ds_numel = 100
    halves = nn.Parameter(torch.empty(5, dtype=torch.float4_e2m1fn_x2), requires_grad=False)
    plain = nn.Parameter(torch.zeros(3, dtype=torch.uint8), requires_grad=False)
    model = make_module(
        a=placeholder, b=make_parameter(), c=plain, d=packed, e=halves, f=nn.Parameter(halves.data, False)
    )
    counts = lc.count_params(model)
    assert counts.by_dtype == {"float32": 101, "uint8": 3, "nf4": 64, "float4_e2m1fn_x2": 20}
    assert counts.bytes == 404 + 3 + 32 + 10


def make_counted_tree(model):
    scan = ModelScan(model)
    count_scan(scan)
    accumulate_counts(scan.root)
    return scan.root


def render_table(root, width=200, **options):
    console = Console(file=io.StringIO(), width=width)
    console.print(make_summary_table(root, **options))
    return [line.split() for line in console.file.getvalue().splitlines()]


def test_summary_table_equal_blocks_are_grouped():
    model = nn.Sequential(
        *(layer for _ in range(6) for layer in (nn.Linear(2, 2), nn.ReLU())), nn.Linear(2, 1)
    )
    lc.freeze(model, "[:3]")
    assert render_table(make_counted_tree(model)) == [
        ["0,", "2", "Linear", "2", "x", "6", "frozen"],
        ["4,", "6", "…", "10", "Linear", "4", "x", "6"],
        ["12", "Linear", "3"],
    ]


def test_summary_table_max_rows_truncates():
    lines = render_table(
        make_counted_tree(nn.Sequential(*(nn.Linear(1, n) for n in range(1, 31)))), max_rows=4
    )
    assert (len(lines), lines[-1]) == (5, ["and", "26", "more"])


def test_summary_table_narrow_terminal_truncates_class():
    root = make_counted_tree(make_module(attention=nn.MultiheadAttention(2, 1).requires_grad_(False)))
    assert render_table(root, width=41, depth=1) == [["attention", "MultiheadAttention", "24", "frozen"]]
    assert render_table(root, width=30, depth=1) == [["attention", "Multih…", "24", "frozen"]]


def test_summary_table_filtered_tree_shows_names_literally():
    root = ModelNode("", ("Model",))
    for name, class_name in (("[bold]\x1b", "torch.nn.Linear"), ("norm", "torch.nn.LayerNorm")):
        parameter = ModelNode("weight", (), ModelNode(name, (class_name,), root), is_parameter=True)
        parameter.total = parameter.trainable = 1500
    accumulate_counts(root)
    only = Selector("class:Linear").select(root).nodes
    assert render_table(root, only=only, max_rows=None) == [["[bold]\\x1b", "Linear", "1.5K"]]


def test_format_count_rounds_to_three_digits():
    assert [format_count(n) for n in (999, 1000, 999_499, 999_500, 7 * 10**9)] == [
        "999",
        "1K",
        "999K",
        "1M",
        "7B",
    ]
