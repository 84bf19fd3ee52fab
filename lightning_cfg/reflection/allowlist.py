"""The allowlist: what a file may name without ``trusted=``."""

import re
import types
from typing import Any

import torch

from lightning_cfg.reflection.generated_types import is_typing_constant
from lightning_cfg.reflection.stored_names import find_stored_name, get_mro_names, get_qualified_name


def make_dotted_names(**members: str) -> frozenset[str]:
    """Return the dotted names of the space-separated members of each module. ``__`` stands for a dot."""
    return frozenset(
        f"{module.replace('__', '.')}.{name}" for module, names in members.items() for name in names.split()
    )


# None of these reads a file, starts a process or runs code that its arguments name. None returns a member of
# an object, as `operator.itemgetter` does, which would give a file access to code that it does not name.
# A file may store a reference to any of them. `graph/trust/call_costs.py` lists those that it may also call.
ALLOWLIST = make_dotted_names(
    _operator="add floordiv matmul mod mul neg pow sub truediv",
    argparse="Namespace",
    builtins="abs bool bytearray bytes complex dict float frozendict frozenset int len list max min range "
    "round set slice sorted str sum tuple",
    collections="Counter OrderedDict defaultdict deque",
    datetime="date.fromisoformat datetime.fromisoformat time.fromisoformat timedelta",
    decimal="Decimal",
    fiddle___src__config="Config",
    fiddle___src__partial="Partial",
    fractions="Fraction",
    functools="Placeholder",
    lightning_cfg__make="array_from_buffer array_from_npy array_item bind constant from_base64 generator "
    "kernel_function named_tuple_class new no_hook object_array omegaconf omitted_value partial read_only "
    "subscript tokenizer tuple_subclass weak without_gradients",
    logging="getLogger",
    math="ceil cos exp floor log sin sqrt tanh",
    numpy="array dtype",
    pathlib="Path PurePosixPath PureWindowsPath",
    re="compile",
    tokenizers="AddedToken",
    torch="Size abs add amax amin argmax argmin bmm cat clamp clip cos device div erf exp expm1 flatten "
    "log log1p log_softmax logsumexp matmul max maximum mean median min minimum mul neg norm pow "
    "prod reciprocal relu relu_ round rsqrt selu sigmoid sign sin softmax sqrt square squeeze stack std sub "
    "sum tanh transpose unsqueeze var",
    torch__nn__functional="Tensor",
    torch__nn__utils__parametrizations="weight_norm",
    torch__optim__swa_utils="get_ema_avg_fn get_ema_multi_avg_fn get_swa_avg_fn get_swa_multi_avg_fn",
    torch__utils__checkpoint="checkpoint",
    torchmetrics__functional__text__sacre_bleu___SacreBLEUTokenizer="_tokenize_13a _tokenize_base "
    "_tokenize_char _tokenize_international _tokenize_zh",
    torchmetrics__metric="jit_distributed_available",
    torchmetrics__utilities__data="dim_zero_cat dim_zero_max dim_zero_mean dim_zero_min dim_zero_sum",
    transformers__generation__configuration_utils="GenerationConfig.from_dict",
    types="SimpleNamespace",
)
_PURE_FUNCTION_PATTERN = re.compile(r"torch\.(nn\.functional|nn\.init|_C\._nn)\.[a-z]\w*")
_TORCH_CLASS_PATTERN = re.compile(r"torch\.(nn\.modules|optim)\.\w+\.[A-Z]\w*")

# Restored by applying state to an uninitialized instance. Includes subclasses that add no `__setstate__`.
_RESTORABLE_PATTERN = re.compile(
    r"""torch\.distributions\.(distribution\.Distribution|transforms\.Transform|constraints\.Constraint)
    | torch\.nn\.modules\.module\._WrappedHook
    | torch\.nn\.utils\.(prune\.BasePruningMethod|weight_norm\.WeightNorm|spectral_norm\.SpectralNorm\w*)
    | torch\.utils\.hooks\.RemovableHandle
    | torchmetrics\.functional\.text\.(sacre_bleu\._SacreBLEU|ter\._Tercom)Tokenizer
    | transformers\.configuration_utils\.Pre[tT]rainedConfig
    | transformers\.core_model_loading\.(ConversionOps|WeightTransform)
    | transformers\.feature_extraction_utils\.FeatureExtractionMixin
    | transformers\.generation\.configuration_utils\.GenerationConfig
    | transformers\.image_processing_base\.ImageProcessingMixin
    | transformers\.processing_utils\.ProcessorMixin
    | transformers\.tokenization_utils_base\.PreTrainedTokenizerBase
    | transformers\.tokenization_(python|utils)\.Trie
    | peft\.tuners\.(lora\.layer\.LoraVariant|adalora\.layer\.RankAllocator)""",
    re.VERBOSE,
)
_SAFE_SETSTATE_PATTERN = re.compile(
    r"""torch\.nn\.modules\..* | torch\.utils\.hooks\..* | torchmetrics\.metric\.Metric\.__setstate__
    | dataclasses\._dataclass_setstate""",
    re.VERBOSE,
)
_TORCH_LAYER_PATTERN = re.compile(r"torch\.(nn\.(modules|utils)|ao\.(nn|quantization)|optim\.swa_utils)\.")

# Libraries whose model classes also have methods that read files or use the network.
_FRAMEWORK_PATTERN = re.compile(
    r"(lightning|lightning_fabric|peft|pytorch_lightning|torch|torchmetrics|transformers)\."
)
_MODEL_METHOD_PATTERN = re.compile(
    r"""(?!register_)\w*(forward|hook)\w* | _infer_parameters
    | prepare_inputs_for_generation | _prepare_encoder_decoder_kwargs_for_generation""",
    re.VERBOSE,
)
_ENCLOSING_METHOD_PATTERN = re.compile(r"__init__|enable_input_require_grads")
#: Methods that PEFT itself replaces on the model that it wraps.
PATCHED_METHODS = frozenset(
    {"prepare_inputs_for_generation", "_prepare_encoder_decoder_kwargs_for_generation"}
)

# The first group that matches is the module to import.
_IMPORTABLE_PATTERN = re.compile(
    r"""(transformers\.models\.\w+\.
       (?:modeling|configuration|tokenization|feature_extraction|(?:image_)?processing)_\w+)\.
    | (transformers\.(?:activations|pytorch_utils|generation\.configuration_utils|modeling_layers
                       |configuration_utils|tokenization_utils_(?:fast|tokenizers)))\.
    | (torchmetrics\.(?:audio|clustering|detection|image|multimodal|nominal|segmentation|shape|text))\.
    | (fiddle|peft|tokenizers|torchmetrics|numpy)\.
    | (kernels\._internals\.layer\.mode|torch\.nn\.utils\.prune|torch\.utils\.checkpoint)\.
    | ((?:lightning\.fabric|lightning_fabric)\.utilities\.data)\.""",
    re.VERBOSE,
)


def is_allowlisted(target: Any) -> bool:
    """Return whether ``target`` is a constant, a pure function, or a torch layer, optimizer or scheduler."""
    if target is Ellipsis or isinstance(
        target, torch.dtype | torch.layout | torch.memory_format | torch.qscheme
    ):
        return True
    if is_torch_class(target) or is_numpy_scalar(target) or is_typing_constant(target):
        return True
    if get_qualified_name(type(target)) == "builtins.sentinel":
        return True
    qualified_name = get_qualified_name(target)
    if not isinstance(target, type) and _PURE_FUNCTION_PATTERN.fullmatch(qualified_name):
        return True
    name = find_stored_name(target) if qualified_name else None
    # Some of `torch.nn.functional` is defined in C, under other names.
    is_torch_builtin = isinstance(target, types.BuiltinFunctionType) and qualified_name.startswith("torch.")
    return name is not None and (
        name in ALLOWLIST or (is_torch_builtin and bool(_PURE_FUNCTION_PATTERN.fullmatch(name)))
    )


def is_torch_class(target: Any) -> bool:
    """Return whether ``target`` is one of torch's layer, optimizer or scheduler classes."""
    return isinstance(target, type) and bool(_TORCH_CLASS_PATTERN.fullmatch(get_qualified_name(target)))


def is_numpy_scalar(target: Any) -> bool:
    is_numpy_class = isinstance(target, type) and get_qualified_name(target).startswith("numpy.")
    return is_numpy_class and "numpy.generic" in get_mro_names(target)


def is_restorable(cls: type) -> bool:
    """Return whether a file may set the state of an instance of the library class ``cls``."""
    return any(map(_RESTORABLE_PATTERN.fullmatch, get_mro_names(cls)))


def is_safe_setstate(method: Any) -> bool:
    # `torch.compile` replaces `Module.__setstate__` with a function of another name.
    return method is torch.nn.Module.__setstate__ or bool(
        _SAFE_SETSTATE_PATTERN.fullmatch(get_qualified_name(method))
    )


def is_kernel_function(target: Any) -> bool:
    """Return whether ``target`` is the module that the ``kernels`` package wraps a function in."""
    return type(target).__qualname__ == "_create_func_module.<locals>.Func"


def is_torch_internal(cls: type) -> bool:
    """Return whether ``cls`` is one of torch's tracers, compilers or wrappers, rather than a layer."""
    name = get_qualified_name(cls)
    return name.startswith("torch.") and not _TORCH_LAYER_PATTERN.match(name)


def is_framework(target: Any) -> bool:
    return is_framework_name(get_qualified_name(target))


def is_framework_name(name: str) -> bool:
    return bool(_FRAMEWORK_PATTERN.match(name))


def is_model_method(name: str, *, is_enclosing: bool) -> bool:
    """Return whether a file may name this framework method or, if ``is_enclosing``, a function in it."""
    return bool(
        _MODEL_METHOD_PATTERN.fullmatch(name) or (is_enclosing and _ENCLOSING_METHOD_PATTERN.fullmatch(name))
    )


def get_importable_module(name: str) -> str | None:
    """Return the library module that may be imported without ``trusted=`` to resolve ``name``."""
    match = _IMPORTABLE_PATTERN.match(name)
    return match[match.lastindex or 0] if match else None
