"""A document that names untrusted code is rejected, and that code is neither imported nor called."""

import sys
from pathlib import Path

import pytest
import torch
import yaml

import lightning_cfg as lc
from lightning_cfg.errors import GraphError, TrustError
from tests.graph import kinds
from tests.graph.trust.documents import make_module, make_symbol, save_checkpoint

FUNCTION = "tests.graph.kinds.record_call"
REFERENCE = {"_target_": FUNCTION, "_call_": False}


UNTRUSTED_DOCUMENTS = {
    "called": make_module(x={"_target_": FUNCTION}),
    "class_path": make_module(x={"class_path": FUNCTION}),
    "partial": make_module(x={"_target_": FUNCTION, "_partial_": True}),
    "attribute": make_module(x=REFERENCE),
    "hook": make_module(_forward_hooks={0: REFERENCE}),
    "argument of a pure function": make_module(
        x={"_target_": "builtins.sorted", "_args_": [[1]], "key": REFERENCE}
    ),
    "factory": make_module(x={"_target_": "collections.defaultdict", "_args_": [REFERENCE]}),
    "bound": make_module(x={"_target_": "lightning_cfg.make.bind", "_args_": [REFERENCE, 1]}),
    "make.call": make_module(
        x={"_target_": "lightning_cfg.make.call", "_args_": [make_symbol("builtins.int")]}
    ),
    "getattr": make_module(x=make_symbol("builtins.getattr")),
    "torch.load": make_module(x=make_symbol("torch.load")),
    "torch.load by alias": make_module(x=make_symbol("torch.nn.functional.torch.load")),
    "an import of the functional module": make_module(
        x=make_symbol("torch.nn.functional.handle_torch_function")
    ),
    "a framework's loader": make_module(
        x=make_symbol("lightning.pytorch.core.module.LightningModule.to_torchscript")
    ),
    "a constructor": make_module(x={"_target_": "tests.graph.kinds.Constructing"}),
    "a constructor as a method": make_module(x=make_symbol("tests.graph.kinds.Constructing.__init__")),
    "post_init": make_module(x={"_target_": "tests.graph.kinds.Doubling", "size": 1}),
    "an inner function": make_module(x={"_target_": FUNCTION, "_inner_": {"name": "<lambda>"}}),
    "own setstate": make_module("tests.graph.kinds.Restoring"),
    "generated code": make_module("torch.fx.graph_module.GraphModule"),
    "shadowed method": make_module(forward=make_symbol("torch.relu")),
    "dunder": make_module(__class__=make_symbol("torch.nn.ReLU")),
    "raw state": {"_module_": "torch.nn.Identity", "_setstate_": {"forward": make_symbol("torch.relu")}},
    "a member picked out of an object": make_module(x={"_target_": "operator.itemgetter", "_args_": ["key"]}),
    "a dict with its own lookup": make_module(x={"_target_": "tests.graph.kinds.Resolving", "_state_": {}}),
    "an item that shadows a method": make_module(
        x={
            "_target_": "tests.graph.kinds.Tagged",
            "_state_": {},
            "_slots_": {"__dict__": {"_ref_": "."}},
            "_items_": {"keys": make_symbol("torch.relu")},
        }
    ),
    "a gradient's hook": make_module(
        x={"_tensor_": "float32[1] trainable", "_backward_hooks": {0: REFERENCE}}
    ),
    "any class": make_module(x={"_target_": "tests.graph.kinds.Unknown", "_state_": {}}),
}


@pytest.fixture(autouse=True)
def clear_recorded_calls():
    import lightning  # noqa: F401  Its names must resolve, so that the policy is what rejects them.

    kinds.calls.clear()


@pytest.mark.parametrize("name", UNTRUSTED_DOCUMENTS)
def test_readers_untrusted_document_raise_trust_error(name):
    document = UNTRUSTED_DOCUMENTS[name]
    for read in (
        lc.instantiate,
        lambda data: lc.from_yaml(yaml.safe_dump(data)),
        lambda data: lc.load(save_checkpoint(data)),
    ):
        with pytest.raises(TrustError, match="trusted="):
            read(document)
    assert kinds.calls == []


def test_load_into_untrusted_document_leaves_methods_and_hooks():
    for name in ("shadowed method", "hook", "dunder"):
        model = torch.nn.Identity()
        with pytest.raises(TrustError) if name != "hook" else pytest.warns(lc.LightningCfgWarning):
            lc.load(save_checkpoint(UNTRUSTED_DOCUMENTS[name]), into=model)
        assert model(torch.tensor(-1)) == -1
    assert kinds.calls == []


@pytest.fixture
def project(tmp_path, monkeypatch):
    Path("project.py").write_text(
        "import os\nfrom torch import nn\n"
        "from tests.graph.kinds import record_call\nclass Net(nn.Module): pass\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("project", None)


def test_load_untrusted_module_is_not_imported(project):
    path = save_checkpoint(make_module("project.Net"))
    with pytest.raises(TrustError, match=r"(?s)Run `import project` first.*trusted=\['project'\]"):
        lc.load(path)
    assert lc.read_snapshot(path).graph.root.head == "project.Net"
    assert lc.diff(path, path) == []
    assert "project" not in sys.modules
    assert type(lc.load(path, trusted=["project"])).__name__ == "Net"


@pytest.mark.parametrize("alias", ["project.record_call", "project.os.getcwd"])
def test_instantiate_trusted_package_excludes_its_imports(project, alias):
    with pytest.raises(TrustError, match="really"):
        lc.instantiate({"_target_": alias}, trusted=["project"])
    assert kinds.calls == []


def test_trust_error_lists_sufficient_trusted_entries():
    document = make_module(
        "tests.graph.kinds.Restoring", a=REFERENCE, b={"_target_": "tests.graph.kinds.Constructing"}
    )
    with pytest.raises(TrustError) as raised:
        lc.instantiate(document)
    trusted = ["tests.graph.kinds.Constructing", "tests.graph.kinds.Restoring", FUNCTION]
    assert f"trusted={trusted}" in str(raised.value)
    assert lc.instantiate(document, trusted=trusted).a is kinds.record_call


def test_instantiate_module_state_calls_no_constructor():
    assert type(lc.instantiate(make_module("tests.graph.kinds.Constructing"))) is kinds.Constructing
    assert kinds.calls == []


def test_instantiate_trusted_true_raises():
    with pytest.raises(TrustError, match="trusted must be a list, got True"):
        lc.instantiate({}, trusted=True)


def test_make_constant_name_outside_allowlist_raises():
    with pytest.raises(GraphError, match="record_call"):
        lc.instantiate({"_target_": "lightning_cfg.make.constant", "_args_": [FUNCTION]})


def test_instantiate_class_as_instance_raises():
    with pytest.raises(GraphError, match="Expected a"):
        lc.instantiate({**make_module(mark=1), "_new_": make_symbol("torch.nn.ReLU")})
    assert not hasattr(torch.nn.ReLU, "mark")


@pytest.mark.parametrize(
    "content", ['a: "\\x24{mark:1}"', {"a": {"_target_": "tests.graph.kinds.Settings", "rate": "${mark:1}"}}]
)
def test_make_omegaconf_interpolation_raises(content):
    with pytest.raises(GraphError, match="interpolations"):
        lc.instantiate({"_target_": "lightning_cfg.make.omegaconf", "_args_": [content]})


def test_trust_error_suggests_one_framework_module():
    with pytest.raises(TrustError, match=r"trusted=\['torch\.not_imported'\]"):
        lc.instantiate(make_module("torch.not_imported.Net"))


def test_instantiate_lazy_object_is_not_accessed():
    name = "tests.graph.kinds.lazy"
    for document in (make_symbol(name), {"_target_": "lightning_cfg.make.constant", "_args_": [name]}):
        with pytest.raises(GraphError):
            lc.instantiate(document)
    assert kinds.calls == []
