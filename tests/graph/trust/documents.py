"""Builders of documents in the YAML form, and documents that exceed the budget."""

import json

import torch

from lightning_cfg.graph.formats.document import dump_document
from lightning_cfg.graph.formats.from_data import from_data
from lightning_cfg.graph.nodes import Graph

HUGE = 2_000_000_000


def make_call(name, *args, **kwargs):
    return {"_target_": name, "_args_": list(args), **kwargs}


def make_partial(name, *args):
    return make_call(name, *args, _partial_=True)


def make_symbol(name):
    return {"_target_": name, "_call_": False}


def make_module(name="torch.nn.Identity", **state):
    return {"_module_": name, "_state_": state}


def save_checkpoint(document, path="file.ckpt"):
    graph = dump_document(Graph(from_data(document)[0]))
    torch.save({"state_dict": {}, "lightning_cfg": {"format": 1, "graph": graph}}, path)
    return path


def make_exponential(join, consumer):
    """Return values that each refer twice to the previous one, so that the last expands to 2**40."""
    values = {"v0": join(1, 1)}
    for index in range(1, 41):
        values[f"v{index}"] = join(*[{"_ref_": f"..v{index - 1}"}] * 2)
    return {**values, "use": consumer}


def make_tuple(*items):
    return make_call("builtins.tuple", list(items))


def make_list(*items):
    return list(items)


def make_shared_modules():
    modules = {"v0": make_module()}
    for index in range(1, 41):
        modules[f"v{index}"] = {
            **make_module(),
            "_modules_": {key: {"_ref_": f"..v{index - 1}"} for key in "ab"},
        }
    return {**make_module(), "_modules_": modules}


def make_repeated_squares():
    values = {"v0": 3}
    for index in range(1, 41):
        values[f"v{index}"] = make_call("_operator.mul", *[{"_ref_": f"..v{index - 1}"}] * 2)
    return values


def make_tokenizer():
    doubling_step = {"type": "Replace", "pattern": {"String": "a"}, "content": "aa"}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "special"), False)
    definition = {
        "added_tokens": [{"id": 0, "content": "a", "normalized": True, **flags}],
        "normalizer": {"type": "Sequence", "normalizers": [doubling_step] * 40},
        "model": {"type": "WordLevel", "vocab": {}, "unk_token": "a"},
    }
    return make_call("lightning_cfg.make.tokenizer", json.dumps(definition))


RANGE = make_call("builtins.range", HUGE)
SUM = make_partial("builtins.sum", RANGE)
POWER = make_partial("_operator.pow", 9, 10_000_000)
LAST_REFERENCE = {"_ref_": "..v40"}
UNBOUNDED_MESSAGE = "any amount of time or memory"
VALUES_MESSAGE = "more than 5,000,000 values"
BYTES_MESSAGE = "more than 1 GiB"
TENSORS_MESSAGE = "tensors that are not in the file"
TYPE_MESSAGE = "Expected an argument of type"

#: Small documents that would take minutes or gigabytes to build, each with a part of its error message.
EXPENSIVE_DOCUMENTS = {
    "sum": (make_call("builtins.sum", RANGE), UNBOUNDED_MESSAGE),
    "pow": (make_call("_operator.pow", 9, HUGE), UNBOUNDED_MESSAGE),
    "round": (make_call("builtins.round", 5, -HUGE), UNBOUNDED_MESSAGE),
    "sorted with a key": (
        make_call("builtins.sorted", [HUGE], key=make_symbol("builtins.bytes")),
        UNBOUNDED_MESSAGE,
    ),
    "a function of torch": (
        make_call("torch.nn.functional.pad", {"_tensor_": "int8[1]"}, [0, HUGE]),
        UNBOUNDED_MESSAGE,
    ),
    "a call of a partial": (make_call("torch.utils.checkpoint.checkpoint", SUM), UNBOUNDED_MESSAGE),
    "a model's method": (make_call("torch.nn.modules.linear.Identity.forward", 1, 1), UNBOUNDED_MESSAGE),
    "an empty NumPy value": (make_call("numpy.void", HUGE), UNBOUNDED_MESSAGE),
    "repeated text": (make_call("_operator.mul", "x", HUGE), TYPE_MESSAGE),
    "squaring": (make_repeated_squares(), VALUES_MESSAGE),
    "a fraction's exponent": (make_call("fractions.Fraction", "1e10000000"), "such as '1/3'"),
    "a decimal as an integer": (
        make_call("builtins.int", make_call("decimal.Decimal", "1e999999")),
        TYPE_MESSAGE,
    ),
    "zero bytes": (make_call("builtins.bytearray", HUGE), TYPE_MESSAGE),
    "zero bytes, by new": (
        make_call("lightning_cfg.make.new", make_symbol("builtins.bytes"), HUGE),
        TYPE_MESSAGE,
    ),
    "a namespace as a class": (
        make_call("lightning_cfg.make.new", make_call("argparse.Namespace", _kwargs_={"__new__": SUM})),
        TYPE_MESSAGE,
    ),
    **{
        f"a range as a {name}": (make_call(name, RANGE), VALUES_MESSAGE)
        for name in ("builtins.list", "builtins.set", "collections.deque", "torch.Size", "numpy.array")
    },
    "a range as a Counter": (make_call("collections.Counter", RANGE), TYPE_MESSAGE),
    "a range as a Namespace": (make_call("types.SimpleNamespace", RANGE), "arguments is not known"),
    "a range as a tensor": ({"_tensor_": "int64[2000000000]", "_values_": RANGE}, VALUES_MESSAGE),
    "a range as hooks": (make_module(_forward_hooks=RANGE), TYPE_MESSAGE),
    "a range as parameters": (
        make_module("torch.nn.Conv1d", _parameters=RANGE),
        "must not contain _parameters",
    ),
    "a range as a closure": (
        {"_target_": "torch.optim.swa_utils.get_ema_avg_fn", "_inner_": {"name": "f", "closure": RANGE}},
        TYPE_MESSAGE,
    ),
    "a factory that a lookup calls": (
        make_call("lightning_cfg.make.array_item", make_call("collections.defaultdict", SUM)),
        TYPE_MESSAGE,
    ),
    "a factory as raw state": (
        {
            "_target_": "torch.utils.hooks.RemovableHandle",
            "_state_": {},
            "_setstate_": make_call("collections.defaultdict", SUM),
        },
        TYPE_MESSAGE,
    ),
    "a property as a slot": (
        {"_target_": "tests.graph.kinds.Settings", "_state_": {}, "_slots_": {"rate": HUGE}},
        "not a slot",
    ),
    "hashing an exponential value": (
        make_exponential(make_tuple, make_call("builtins.set", [{"_ref_": "...v40"}])),
        VALUES_MESSAGE,
    ),
    "an exponential key": (
        make_exponential(make_tuple, make_call("builtins.dict", [[{"_ref_": "....v40"}, 1]])),
        VALUES_MESSAGE,
    ),
    "printing an exponential value": (
        make_exponential(make_list, make_call("tests.graph.kinds.Colour", LAST_REFERENCE)),
        VALUES_MESSAGE,
    ),
    "an exponential tensor": (
        make_exponential(make_list, {"_tensor_": "int8[1]", "_values_": LAST_REFERENCE}),
        VALUES_MESSAGE,
    ),
    "an exponential config": (
        make_exponential(make_list, make_call("lightning_cfg.make.omegaconf", LAST_REFERENCE)),
        VALUES_MESSAGE,
    ),
    "exponential modules": (make_shared_modules(), VALUES_MESSAGE),
    "wide elements": (make_call("numpy.array", ["a"] * 10, dtype="U100000000"), BYTES_MESSAGE),
    "wide character ranges": (make_call("re.compile", "[\u0100-\uffff]" * 2000, 2), VALUES_MESSAGE),
    "a logger with many parents": (make_call("logging.getLogger", "a." * 50_000), "at most 500 characters"),
    "an exponential normalizer": (make_tokenizer(), BYTES_MESSAGE),
    "a huge layer": (make_call("torch.nn.Linear", 100_000, 100_000), BYTES_MESSAGE),
    "huge statistics": (make_call("torch.nn.BatchNorm1d", 1_000_000_000, affine=False), BYTES_MESSAGE),
    "a deep layer": (make_call("torch.nn.LSTM", 1, 1, 100_000_000), TENSORS_MESSAGE),
    "many copies": (
        make_call("torch.nn.TransformerEncoder", make_call("torch.nn.Tanh"), 100_000_000),
        VALUES_MESSAGE,
    ),
    "text as a size": (make_call("torch.nn.Conv1d", 1, 1, [HUGE], dilation="x", padding="same"), "too large"),
    "a range as a kernel": (make_call("torch.nn.Conv1d", 1, 1, RANGE), VALUES_MESSAGE),
    "the rows of a tensor": (
        make_call("torch.nn.Conv1d", 1, 1, {"_tensor_": "int8[2000000000]"}),
        TENSORS_MESSAGE,
    ),
    "a partial that a copy calls": (
        make_call(
            "torch.nn.TransformerEncoder",
            make_call("argparse.Namespace", _kwargs_={"__deepcopy__": POWER}),
            1,
        ),
        "could run the partial",
    ),
    "a scheduler's power": (
        make_call(
            "torch.optim.lr_scheduler.CyclicLR",
            make_call("torch.optim.SGD", [{"_tensor_": "float32[1] trainable"}]),
            1,
            2,
            mode="exp_range",
            gamma=9,
            last_epoch=10_000_000,
        ),
        "could run the SGD",
    ),
    "a recurrent layer's old state": (
        make_module("torch.nn.LSTM", _all_weights=[[0]], num_layers=HUGE, bidirectional=False, bias=True),
        TYPE_MESSAGE,
    ),
}
