"""Time the conversion of a model to YAML and Fiddle's JSON. `--all` adds Fiddle's writer at 9,000 modules."""

import sys

import torch
import yaml
from fiddle.experimental import serialization
from torch import nn

import lightning_cfg as lc
from benchmarks.measure import measure_best_time, print_comparison
from lightning_cfg.graph.formats.document import dump_document
from lightning_cfg.graph.formats.fiddle_objects import to_fiddle_json
from lightning_cfg.graph.redaction.redactor import Redactor
from lightning_cfg.graph.serializer import serialize
from lightning_cfg.snapshot.model_record import serialize_model


def make_model(module_count, *, has_identical_blocks):
    widths = (8 if has_identical_blocks else 8 + 2 * index for index in range(module_count // 10))
    with torch.device("meta"):
        return nn.Sequential(*(nn.TransformerEncoderLayer(width, 2, 16) for width in widths))


def describe_module(module):
    """Return the minimal hand-written description: classes, scalar attributes, shapes and children."""
    return {
        "class": type(module).__name__,
        **{key: value for key, value in vars(module).items() if type(value) in (int, float, str)},
        **{name: list(parameter.shape) for name, parameter in module.named_parameters(recurse=False)},
        **{name: describe_module(child) for name, child in module.named_children()},
    }


def iter_library_models():
    import transformers

    with torch.device("meta"):
        yield "Llama", transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=126))
        yield "T5", transformers.T5ForConditionalGeneration(transformers.T5Config(num_layers=48))


def benchmark_model(model, label, *, includes_fiddle_writer=False):
    module_count = len(list(model.modules()))
    case = f"{module_count:,} modules, {label}"
    is_large = module_count > 10_000
    repeat = 2 if is_large else 5
    floor = measure_best_time(lambda: list(model.parameters()), repeat)
    peers = (
        {}
        if is_large
        else {"yaml.safe_dump": measure_best_time(lambda: yaml.safe_dump(describe_module(model)), 2)}
    )
    print_comparison(f"YAML, {case}", measure_best_time(lambda: lc.to_yaml(model), repeat), peers, floor)
    peers = {}
    if includes_fiddle_writer:
        config = lc.to_config(model)
        peers = {"dump_json": measure_best_time(lambda: serialization.dump_json(config), 1)}
    print_comparison(
        f"Fiddle, {case}", measure_best_time(lambda: to_fiddle_json(serialize(model)), repeat), peers, floor
    )
    stored_graph_time = measure_best_time(
        lambda: dump_document(serialize_model(model, Redactor()).graph), repeat
    )
    print_comparison(
        f"stored graph, {case}",
        stored_graph_time,
        {"state_dict": measure_best_time(model.state_dict, repeat)},
        floor,
    )


if __name__ == "__main__":
    for size in (90, 900, 9000, 90_000):
        includes_fiddle_writer = size <= 900 or (size == 9000 and "--all" in sys.argv)
        benchmark_model(
            make_model(size, has_identical_blocks=True),
            "identical blocks",
            includes_fiddle_writer=includes_fiddle_writer,
        )
    benchmark_model(make_model(9000, has_identical_blocks=False), "distinct blocks")
    for name, model in list(iter_library_models()):
        benchmark_model(model, name)
