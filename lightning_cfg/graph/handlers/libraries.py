"""Serialize the objects of Fiddle, OmegaConf and Hugging Face for which the pickle protocol is unsuitable."""

import sys
from typing import Any

from lightning_cfg import make
from lightning_cfg.graph.handlers.objects import serialize_by_protocol
from lightning_cfg.reflection.allowlist import is_kernel_function
from lightning_cfg.reflection.handler_results import Call, Opaque
from lightning_cfg.reflection.registry import Handler
from lightning_cfg.reflection.stored_names import get_qualified_name


def serialize_kernel_function(module: Any) -> Call | None:
    """Return the call for an unmodified module in which ``kernels`` wraps a function, or else None."""
    if not is_kernel_function(module) or "forward" in vars(module):
        return None
    reduced = module.__reduce__()
    name = f"{type(module).__module__}.{reduced}" if isinstance(reduced, str) else ".".join(reduced[1])
    return Call(make.kernel_function, (name,))


def _serialize_buildable(buildable: Any) -> Call | Opaque:
    """Return the call that a Fiddle config stands for."""
    fiddle = sys.modules["fiddle"]
    if not isinstance(buildable, fiddle.Config | fiddle.Partial):
        return Opaque(get_qualified_name(type(buildable)), "fiddle_type")
    arguments = fiddle.ordered_arguments(buildable)
    args, kwargs = buildable.__signature_info__.transform_to_args_kwargs(arguments)
    return Call(fiddle.get_callable(buildable), tuple(args), kwargs, isinstance(buildable, fiddle.Partial))


def _serialize_unbuilt_buildable(buildable: Any) -> Call | Opaque:
    """Return the call that creates the Fiddle config itself."""
    call = _serialize_buildable(buildable)
    if isinstance(call, Opaque):
        return call
    if any(buildable.__argument_tags__.values()):
        return Opaque(get_qualified_name(type(buildable)), "fiddle_tags")
    return Call(type(buildable), (call.target, *call.args), call.kwargs)


def _serialize_omegaconf(config: Any) -> Call:
    omegaconf = sys.modules["omegaconf"].OmegaConf
    flags = {"struct": omegaconf.is_struct(config), "readonly": omegaconf.is_readonly(config)}
    return Call(make.omegaconf, (_resolve_omegaconf(config),), {name: True for name in flags if flags[name]})


def _resolve_omegaconf(config: Any) -> Any:
    """Return the resolved content of ``config``. An interpolation that fails stays as text."""
    omegaconf = sys.modules["omegaconf"]

    def resolve_item(key: Any, template: Any) -> Any:
        try:
            value = config[key]
        except omegaconf.errors.OmegaConfBaseException:
            return template  # For example, a worker process lacks Hydra's resolvers.
        return _resolve_omegaconf(value) if omegaconf.OmegaConf.is_config(value) else value

    templates = omegaconf.OmegaConf.to_container(config)
    if isinstance(templates, dict):
        return {key: resolve_item(key, template) for key, template in templates.items()}
    return templates and [resolve_item(index, template) for index, template in enumerate(templates)]


def _serialize_generation_config(config: Any) -> Any:
    def get_settings(instance: Any) -> dict[str, Any]:
        return {key: value for key, value in vars(instance).items() if key != "_original_object_hash"}

    cls = type(config)
    defaults = get_settings(cls())
    changed = {key: value for key, value in get_settings(config).items() if defaults.get(key, ...) != value}
    try:
        is_reproduced = get_settings(cls.from_dict(dict(changed))) == get_settings(config)
    except ValueError:  # It was edited into a state that its constructor rejects.
        is_reproduced = False
    if is_reproduced:
        return Call(cls.from_dict, kwargs={"config_dict": changed})
    return serialize_by_protocol(config)


HANDLERS: dict[str, Handler] = {
    "fiddle._src.config.Buildable": _serialize_buildable,
    "omegaconf.basecontainer.BaseContainer": _serialize_omegaconf,
    "tokenizers.AddedToken": lambda token: Call(type(token), kwargs=token.__getstate__()),
    "tokenizers.Tokenizer": lambda tokenizer: Call(make.tokenizer, (tokenizer.to_str(),)),
    "transformers.generation.configuration_utils.GenerationConfig": _serialize_generation_config,
}
#: These take precedence for a value that a module holds.
MODULE_STATE_HANDLERS: dict[str, Handler] = {"fiddle._src.config.Buildable": _serialize_unbuilt_buildable}
