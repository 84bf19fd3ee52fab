"""The private names of LightningCLI and jsonargparse behind `lightning_cli` and `cli_base`."""

import dataclasses
import inspect
from typing import TYPE_CHECKING

import pytest
from jsonargparse import _parameter_resolvers
from lightning.pytorch.cli import LightningCLI

import lightning_cfg as lc
from lightning_cfg.integration import lightning_cli
from tests.cli.models import Data, Model
from tests.cli.support import TRAINER_SETTINGS
from tests.support import Regressor

if TYPE_CHECKING:
    from collections.abc import Sequence

    from absent_package import Tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:LightningCLI's args parameter")


@dataclasses.dataclass
class Settings:
    tokenizer: Tokenizer | None = None
    depth: int = 1


class DeferredAnnotationModel(Regressor):
    def __init__(
        self,
        sizes: Sequence[int] = (),
        tokenizer: Tokenizer | None = None,
        name: str = "",
        settings: Settings | None = None,
        **kwargs,
    ):
        super().__init__(**kwargs)
        self.sizes, self.tokenizer, self.name, self.settings = sizes, tokenizer, name, settings


class LinkingCLI(LightningCLI):
    def add_arguments_to_parser(self, parser):
        parser.link_arguments("data.root", "model.name")


def test_overridden_methods_have_expected_signatures():
    assert list(inspect.signature(LightningCLI._parse_ckpt_path).parameters) == ["self"]
    assert list(inspect.signature(LightningCLI._parser).parameters) == ["self", "subcommand"]
    assert "self._parse_ckpt_path()" in inspect.getsource(LightningCLI.__init__)


def test_parser_accessors_stock_cli_return_declarations():
    cli = LinkingCLI(Model, Data, args=["validate", "--trainer", TRAINER_SETTINGS], save_config_callback=None)
    parser, parsed = lightning_cli.find_parsed_arguments(cli.trainer)
    assert parsed.model.name == "data"
    assert lightning_cli.get_subcommand_parsers(cli)["validate"] is parser
    assert lightning_cli.get_declared_class(parser, "model") is Model
    assert {"model", "trainer", "ckpt_path"} <= lightning_cli.get_declared_keys(parser)
    assert lightning_cli.get_declared_options(parser)["--model.lr"].dest == "model.lr"
    assert lightning_cli.get_argument_links(parser) == [(["data.root"], "model.name", "parse")]


def test_resolve_parameters_deferred_annotations_follows_kwargs():
    names = [parameter.name for parameter in lightning_cli.resolve_parameters(DeferredAnnotationModel)]
    assert names == ["sizes", "tokenizer", "name", "settings", "backbone", "lr"]
    assert _parameter_resolvers.inspect is inspect


@pytest.mark.parametrize("is_declared", [True, False])
def test_config_cli_deferred_annotations_accepts_arguments(is_declared):
    flags = ["--trainer", TRAINER_SETTINGS, "--checkpoint.dir=run"]
    flags += [] if is_declared else ["--model", f"{__name__}.DeferredAnnotationModel"]
    classes = DeferredAnnotationModel if is_declared else None, Data
    model_flags = ["--model.sizes=[3]", "--model.name=no", "--model.lr=0.5", "--model.settings.depth=2"]
    for arguments in (["fit", *flags, *model_flags], ["validate", *flags, "--ckpt_path=last"]):
        model = lc.ConfigCLI(*classes, args=arguments).model
        assert (list(model.sizes), model.name, model.lr, model.settings.depth) == ([3], "no", 0.5, 2)
