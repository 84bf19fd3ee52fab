"""The codes that a graph stores for omitted and opaque values, and their messages. Imports no torch.

Resumes compare the codes, so a code never changes. A message can be reworded freely.
"""

# The heads of `omitted` nodes. Those of format 1 are spelled as phrases.
CALLBACK = "a callback"
CACHED_BATCH = "cached_batch"
CLI_OPTIMIZER = "the optimizer that LightningCLI was given"
DATALOADER = "a data loader"
DATA_MODULE = "a data module"
DATASET = "a dataset"
HANDLER_STATE = "what the module's handler builds"
LOGGER = "a logger"
OPTIMIZER = "an optimizer"
PROCESS_GROUP = "a process group"
SAMPLER = "a sampler"
SCHEDULER = "a scheduler"
STEP_OUTPUTS = "what was collected during the run"
TRAINER = "the Trainer"
# Prefixes of the code of the runtime object that owns a function.
HOOK_OF = "a hook of "
METHOD_OF = "a method of "

_OMISSION_MESSAGES = {
    CACHED_BATCH: "a cached batch",
    CLI_OPTIMIZER: "the optimizer of LightningCLI",
    STEP_OUTPUTS: "step outputs",
}

# The child of an `opaque` node is one of these keys, optionally followed by ": " and a detail.
_BLOCKER_MESSAGES = {
    "argument_cycle": "it is among its own constructor arguments",
    "custom_getstate": "its __getstate__ omits the module's attributes, and it has no __setstate__",
    "custom_reduce": "its class overrides __reduce__. Register a handler that builds it",
    "data_argument": "it looks like data, which is never stored. Pass a path instead",
    "fiddle_tags": "its tags cannot be recorded. Remove them with fdl.clear_tags",
    "fiddle_type": "only fdl.Config and fdl.Partial can be recorded",
    "flat_shard": "FSDP 1 or DeepSpeed has replaced it with a flat shard",
    "freed_storage": "its storage has been freed",
    "generated_code": "it holds generated code, which is never stored. Register a handler that builds it",
    "max_depth": "it is nested more than {} levels deep",
    "no_name": "it cannot be found by its name. Define it at the top level of a module",
    "nonlocal_assignment": "it assigns to a nonlocal variable. Keep that state on the module",
    "not_imported": "it is not imported",
    "reduce_failed": "reading its state failed with {}",
    "runtime_object": "it belongs to a run. Register a handler that builds it",
    "tensor_dtype": "torch cannot save {}. Keep it as bytes",
    "tensor_layout": "it is a nested or MKL-DNN tensor. Convert it to a dense tensor",
    "tensor_subclass": "it is a tensor subclass. Register a Decomposer for it",
    "unknown_argument": "its value is not known. Call save_hyperparameters(), or register a handler",
    "unknown_arguments": "its constructor arguments are not known. Register a handler for it",
    "unknown_variadic": "its *args or **kwargs are not known. Call save_hyperparameters()",
    "unnamed_scope": "it is defined at {}, and code is never stored. Define it with `def` at the top level "
    "of a module, or inside a method of the model",
    "weak_referent": "its referent is not part of the model",
}


def format_omission(code: str) -> str:
    """Return the description of the value that an ``omitted`` node with the head ``code`` replaces."""
    return _OMISSION_MESSAGES.get(code, code)


def format_blocker(reason: object) -> str:
    """Return the message for the reason in an ``opaque`` node. A reason that is no code is returned as is."""
    code, _, detail = str(reason).partition(": ")
    return _BLOCKER_MESSAGES[code].format(detail) if code in _BLOCKER_MESSAGES else str(reason)
