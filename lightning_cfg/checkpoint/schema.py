"""The entry that this package adds to a checkpoint: its format version, section names and section types.

The strings in this module are stored in files, so they never change.
"""

from typing import Any, Final, NotRequired, TypedDict

CHECKPOINT_KEY: Final = "lightning_cfg"
#: The version that this release writes. It reads every version from 1 to this one.
FORMAT_VERSION: Final = 2

CONFIG_SECTION: Final = "config"
ORIGINS_SECTION: Final = "origins"
ENVIRONMENT_SECTION: Final = "environment"
GRAPH_SECTION: Final = "graph"
RECIPE_SECTION: Final = "recipe"
DATA_SECTION: Final = "data"
KEYS_SECTION: Final = "keys"
RELOAD_SECTION: Final = "reload"
DIRECTORY_SECTION: Final = "folder"
FREEZE_SECTION: Final = "frozen"
WARM_START_SECTION: Final = "warm_start"
RESUME_SECTION: Final = "resume"
RESUME_STATE_SECTION: Final = "resume_state"

#: The directory, beside a run's incremental checkpoints, that holds their unchanged tensors.
TENSOR_STORE_DIRECTORY: Final = "tensor_store"
#: The zip member of an incremental checkpoint that maps other members' names to tensor store entries.
MANIFEST_MEMBER: Final = "tensor_store.json"
#: The zip member that holds the pickle of an incremental checkpoint. Its ``data.pkl`` only raises an error.
INCREMENTAL_PICKLE_MEMBER: Final = "incremental.pkl"


class StoreReference(TypedDict):
    """A value of the manifest. ``sha256`` is also the file name of the tensor store entry."""

    sha256: str
    size: int
    crc32: int


class ReloadSection(TypedDict):
    """The requirements of ``load``. They are only displayed, and never grant trust."""

    obstacles: list[str]
    trusted: list[str]
    imports: list[str]


class DirectorySection(TypedDict, total=False):
    """The identity of the run, and its best checkpoint relative to the run directory."""

    run: str | None
    path: str | None
    pool: str | None
    monitor: str | None
    mode: str | None
    best: str | None
    score: float | None


class WarmStartSection(TypedDict):
    """The fields of the ``WarmStartReport`` that the run began with."""

    path: str
    matched: list[str]
    missing: list[str]
    unexpected: list[str]
    mismatched: dict[str, str]
    prefix_added: str
    prefix_removed: str


class CheckpointEntry(TypedDict):
    """The value of ``checkpoint[CHECKPOINT_KEY]``. A section is present if its callback was."""

    format: int
    config: NotRequired[dict[str, Any]]
    origins: NotRequired[dict[str, Any]]
    environment: NotRequired[dict[str, Any]]
    #: A graph document, as JSON text.
    graph: NotRequired[str]
    #: A graph document, as JSON text.
    recipe: NotRequired[str]
    #: By graph path, the large values and the tensors that ``state_dict`` lacks.
    data: NotRequired[dict[str, Any]]
    #: By graph path, the ``state_dict`` key of each tensor whose key differs from its path.
    keys: NotRequired[dict[str, str]]
    reload: NotRequired[ReloadSection]
    folder: NotRequired[DirectorySection]
    #: By path, the settings that ``Freeze`` replaced.
    frozen: NotRequired[dict[str, Any]]
    warm_start: NotRequired[WarmStartSection]
    #: The state at fit start, and the changes of earlier resumes.
    resume: NotRequired[dict[str, Any]]
    #: The state of each rank, which can hold tensors. Since format 2.
    resume_state: NotRequired[Any]
