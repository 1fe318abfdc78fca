"""What a valid checkpoint is."""

from . import position_scale
from .config import (
    ARCHITECTURE,
    CLASSIFIER,
    MODEL_TYPE,
    Config,
    check_config,
    check_same_settings,
    describes_scale_seq,
    quantisation_of,
    with_overrides,
)
from .errors import BadCheckpoint, MissingFile, NoWeights, naming
from .json_files import (
    CONFIG_FILE,
    check_side_files,
    check_tokenizer,
    read_config_file,
    read_json,
)
from .quantisation import Quantisation
from .schemes import BLOCK, Scheme
from .serving_plan import UNUSED_KV_SCALES, check_launch, fp8_at_load, gpu_schemes, uses_kv_scales
from .tensors import (
    EXTRA_TABLES,
    FIRST_TABLE,
    HEAD,
    KV_SCALES,
    SCORE_HEAD,
    Arrays,
    check_tensor,
    check_tie,
    is_derived,
    table_names,
    tensor_shapes,
)
from .weight_files import INDEX_FILE, SINGLE_FILE, check_weights, open_tensors, weight_files
from .window import Window, read_window

__all__ = [
    "ARCHITECTURE",
    "BLOCK",
    "CLASSIFIER",
    "CONFIG_FILE",
    "EXTRA_TABLES",
    "FIRST_TABLE",
    "HEAD",
    "INDEX_FILE",
    "KV_SCALES",
    "SCORE_HEAD",
    "SINGLE_FILE",
    "MODEL_TYPE",
    "UNUSED_KV_SCALES",
    "Arrays",
    "BadCheckpoint",
    "Config",
    "MissingFile",
    "NoWeights",
    "Quantisation",
    "Scheme",
    "Window",
    "check_config",
    "check_launch",
    "check_same_settings",
    "check_side_files",
    "check_tensor",
    "check_tie",
    "check_tokenizer",
    "check_weights",
    "describes_scale_seq",
    "fp8_at_load",
    "gpu_schemes",
    "is_derived",
    "naming",
    "open_tensors",
    "position_scale",
    "quantisation_of",
    "read_config_file",
    "read_json",
    "read_window",
    "table_names",
    "tensor_shapes",
    "uses_kv_scales",
    "weight_files",
    "with_overrides",
]
