import argparse
import types

import torch
from torch import nn

from lightning_cfg.params.traversal import iter_modules
from lightning_cfg.resume.attribute_state import AttributeTracker, find_generators


class Schedule:
    def __init__(self):
        self.step = 0


def make_tracked_module():
    module = nn.LSTM(2, 2)
    module.schedule, module.parser = Schedule(), argparse.ArgumentParser()
    module.history, module.counts, module.api_key = [], torch.zeros(2), "first"
    module.writer, module.has_writer, module.unchanged = None, False, ["training text"]
    return module, AttributeTracker(lambda: {"model": module})


def test_capture_state_changed_attributes_only_holds_own_plain_state():
    module, tracker = make_tracked_module()
    module.schedule.step, module.parser.prog, module.api_key = 3, "other", "refreshed-secret"
    module.weight_ih_l0.data.add_(1)
    assert tracker.capture_state().keys() == {"model.schedule.step"}
    assert tracker.unsupported == {}


def test_capture_state_new_object_is_reported_without_its_flag():
    module, tracker = make_tracked_module()
    module.writer, module.has_writer = argparse.ArgumentParser(), True
    assert tracker.capture_state() == {}
    assert tracker.unsupported.keys() == {"model.writer"}


def test_restore_state_in_place_change_keeps_aliases():
    module, tracker = make_tracked_module()
    module.history.append(0.5)
    module.counts += 1
    module.added = (1, 2)
    restored, restored_tracker = make_tracked_module()
    history, counts = restored.history, restored.counts[:1]
    restored_tracker.restore_state(tracker.capture_state())
    assert (history, counts.tolist(), restored.added) == ([0.5], [1.0], (1, 2))


def test_find_generators_nested_and_cyclic_objects_returns_each_once():
    generator = torch.Generator()
    root = types.SimpleNamespace(transforms=[types.SimpleNamespace(generator=generator, alias=generator)])
    root.parent = root
    assert list(find_generators({"dataset": root}).values()) == [generator]


def make_tracked_model():
    model = nn.Sequential(nn.Dropout(0.5), nn.Conv1d(1, 1, 1))
    return model, AttributeTracker(lambda: {f"model.{path}": module for path, module in iter_modules(model)})


def test_tracker_plain_layer_captures_only_changed_attributes():
    model, tracker = make_tracked_model()
    model.eval()
    assert tracker.capture_state() == {}
    model[0].p, model[1].scale = 0.25, torch.ones(2)
    assert tracker.capture_state().keys() == {"model.0.p", "model.1.scale"}


def test_tracker_restored_plain_layer_is_captured_at_its_baseline_value():
    source, source_tracker = make_tracked_model()
    source[0].p = 0.25
    model, tracker = make_tracked_model()
    tracker.restore_state(source_tracker.capture_state())
    assert model[0].p == 0.25
    model[0].p = 0.5
    assert tracker.capture_state().keys() == {"model.0.p"}


def test_find_generators_on_torch_layer_is_found():
    layer = nn.Dropout()
    layer.generator = torch.Generator()
    assert find_generators({"plain": nn.ReLU(), "layer": layer}) == {"layer.generator": layer.generator}
