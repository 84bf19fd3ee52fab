import re
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import lightning_cfg as lc
from lightning_cfg.errors import SelectorError
from lightning_cfg.params import patterns
from lightning_cfg.params.scan import ModelScan
from lightning_cfg.params.selector import Selector
from tests.params.models import get_paths, make_module, make_parameter


def make_block():
    return make_module(attn=nn.Linear(2, 2, bias=False), norm=nn.RMSNorm(2))


@pytest.fixture(scope="module")
def model():
    backbone = make_module(embed=nn.Embedding(3, 2), layers=nn.ModuleList(make_block() for _ in range(11)))
    return make_module(backbone=backbone, backbone2=nn.RMSNorm(2), head=nn.Linear(2, 1))


def make_layer_paths(*numbers, parts=("attn", "norm")):
    return [f"backbone.layers.{number}.{part}.weight" for number in numbers for part in parts]


@pytest.mark.parametrize(
    ("selector", "expected"),
    [
        ("head", ["head.weight", "head.bias"]),
        ("backbone", ["backbone.embed.weight", *make_layer_paths(*range(11))]),
        ("backbone.layers.1", make_layer_paths(1)),
        ("backbone.layers[-2:]", make_layer_paths(9, 10)),
        ("backbone.layers[-1].attn", make_layer_paths(10, parts=["attn"])),
        ("backbone[1][::5].n*", make_layer_paths(0, 5, 10, parts=["norm"])),
        ("*.layers[0]", make_layer_paths(0)),
        ("*.bias", ["head.bias"]),
        ("backbone.layers.1?", make_layer_paths(10)),
        ("backbone.*.attn", make_layer_paths(*range(11), parts=["attn"])),
        (r"re:backbone\.layers\.[12]", make_layer_paths(1, 2)),
        (re.compile("HEAD.B.*", re.I), ["head.bias"]),
        ("class:Embedding", ["backbone.embed.weight"]),
        ("class:torch.nn.Emb*", ["backbone.embed.weight"]),
        (nn.Embedding, ["backbone.embed.weight"]),
        ("backbone.layers[:2] & class:RMSNorm", make_layer_paths(0, 1, parts=["norm"])),
        (["not *.norm", "backbone.layers[:2]"], make_layer_paths(0, 1, parts=["attn"])),
        (["!backbone", "!head"], ["backbone2.weight"]),
    ],
)
def test_selector_valid_term_selects_expected_paths(model, selector, expected):
    assert get_paths(model, selector) == expected
    assert get_paths(model, Selector(selector).terms) == expected


@pytest.mark.parametrize(
    ("selector", "message"),
    [
        ("bakbone", "Did you mean 'backbone'"),
        ("backbone.layer[-2:]", "Did you mean 'backbone.layers'"),
        ("layers", "root. Did you mean 'backbone.layers'"),
        ("*.atn", "Did you mean 'backbone.layers.0.attn'"),
        ("zzz", "contains backbone, backbone2, head"),
        ("backbone.layers[11]", "has 11 items"),
        ("backbone.layers[-12]", "has 11 items"),
        ("re:attn", "only part of 'backbone.layers.0.attn'"),
        ("class:Liner", "Did you mean 'Linear'"),
        ("head & class:RMSNorm", "do not overlap"),
        (["backbone", "not haed"], "Did you mean 'head'"),
        (["head", "not *.weight", "not *.bias"], "excludes all"),
        ("", "empty"),
        ("not class:", "empty"),
        ([], "empty"),
        ("re:(", "malformed"),
        ("backbone, head", "in a list"),
        ("backbone.layers[0-3]", "malformed"),
        ("backbone.layers[::0]", "step"),
        (0, "quote a bare number"),
        ({"head": 1}, "type dict"),
    ],
)
def test_selector_invalid_term_raises_with_hint(model, selector, message):
    with pytest.raises(SelectorError, match=re.escape(message)):
        lc.count_params(model, selector)


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        (r"(?:(.)|(.)|(.))*\1\2\3[!?]", "exceeded the timeout"),
        (r"(|a){4000000000}", "limit is 100,000"),
        (r"((a{100}){100}){100}", "limit is 100,000"),
        ("(" * 30 + "a" + "b)+" * 30, "limit is 100,000"),
    ],
)
def test_regex_term_excessive_cost_raises_in_any_thread(model, pattern, message, monkeypatch):
    monkeypatch.setattr(patterns, "BASE_TIMEOUT_SECONDS", 0.2)
    with ThreadPoolExecutor(1) as thread, pytest.raises(SelectorError, match=message):
        thread.submit(lc.freeze, model, f"re:{pattern}").result()


@pytest.mark.parametrize(
    "pattern",
    [r"(?!h)\w+", r"(\w)\1", "a{e}", "(?i)\u00c9T\u00c9", "\ud800", "[[:a:]+", "a{,2}", r"\N{DIGIT ONE}|aa"],
)
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_regex_term_extension_syntax_matches_like_re(pattern):
    names = ["head", "aa", "a{e}", "\u00e9t\u00e9", "\ud800"]
    model = make_module(**{name: make_parameter() for name in names})
    assert get_paths(model, f"re:{pattern}") == [name for name in names if re.fullmatch(pattern, name)]


PATTERN_TOKENS = [
    *"ab1e.*+?|()[]{},^-:<= ",
    "{1}",
    "{e}",
    "{1,2}",
    r"\d",
    r"\[",
    "[:alpha:]",
    "(?:",
    "(?=",
    "(?x)",
]


@settings(max_examples=1000)
@given(st.lists(st.sampled_from(PATTERN_TOKENS), max_size=6).map("".join))
def test_match_paths_any_pattern_agrees_with_re(pattern):
    paths = ["", "a", "b", "ab", "aa", "1", "[", "]", "{", "a]", "a{e}", "a{}", ":", "a.b"]
    with warnings.catch_warnings(action="ignore"):
        try:
            expected = [re.fullmatch(pattern, path) is not None for path in paths]
        except re.error:
            return
        assert patterns.match_paths(pattern, paths) == expected


def test_selector_term_order_does_not_matter(model):
    terms = ["head", "backbone.layers.0", "not head.bias", "not backbone.layers.0.norm.weight"]
    assert lc.count_params(model, terms).total == lc.count_params(model, terms[::-1]).total == 6


SLICE_BOUNDS = st.none() | st.integers(-7, 7)


@given(st.builds(slice, SLICE_BOUNDS, SLICE_BOUNDS, st.sampled_from([None, 1, 2, -1, -3])), st.booleans())
def test_slice_term_any_bounds_matches_python_slicing(index, is_plain_list):
    items = [nn.PReLU(), nn.PReLU(), nn.ReLU(), nn.PReLU(), nn.ReLU()]
    model = make_module(items=[*items, "text"] if is_plain_list else nn.Sequential(*items))
    expected = {id(item.weight) for item in list(model.items)[index] if isinstance(item, nn.PReLU)}
    selector = f"items[{index.start}:{index.stop}:{index.step}]".replace("None", "")
    try:
        actual = {id(entry.param) for entry in lc.walk_params(model, selector)}
    except SelectorError:
        actual = set()
    assert actual == expected


@given(st.text(alphabet='ab.*?[]:-01"\\!& ', max_size=12))
def test_selector_any_text_selects_or_raises_selector_error(text):
    try:
        assert (
            Selector(text)
            .select(ModelScan(make_module(a=nn.Sequential(nn.PReLU()), b=nn.PReLU())).root)
            .nodes
        )
    except SelectorError as error:
        assert "selector" in str(error)


def test_selector_tied_weight_reports_other_names():
    model = make_module(embed=nn.Embedding(3, 2), head=nn.Linear(2, 3))
    model.head.weight = model.embed.weight

    def get_ties(selector):
        return Selector(selector).select(ModelScan(model).root).ties

    assert get_ties("head") == ["selecting head.weight also selects embed.weight"]
    assert get_ties("embed") == ["selecting embed.weight also selects head.weight"]
    assert get_ties("not embed") == ["excluding embed.weight also excludes head.weight"]
    assert (
        get_ties(["embed", "head"])
        == get_ties("head.bias")
        == get_ties(["not embed", "not head.weight"])
        == []
    )
    assert get_paths(model, "not embed") == ["head.bias"]
