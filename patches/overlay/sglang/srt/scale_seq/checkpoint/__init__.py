"""What a valid checkpoint is.

`scale-seq` loads this package out of its patch and runs the same rules without sglang. So it
imports only itself, the standard library and safetensors.
"""

from .config import (
    ARCHITECTURE,
    MODEL_TYPE,
    Config,
    check_config,
    check_same_settings,
    describes_scale_seq,
    quantisation_of,
    with_overrides,
)
from .errors import BadCheckpoint, NoWeights
from .json_files import (
    CONFIG_FILE,
    check_side_files,
    check_tokenizer,
    read_config_file,
    read_json,
)
from .pool_split import PoolSplit
from .quantisation import Quantisation
from .schemes import BLOCK, Scheme
from .serving_plan import check_launch, gpu_schemes
from .tensors import (
    EXTRA_TABLES,
    FIRST_TABLE,
    HEAD,
    KV_SCALES,
    Arrays,
    check_tensor,
    check_tie,
    is_derived,
    table_names,
    tensor_shapes,
)
from .weight_files import check_weights, open_tensors, weight_files
from .window import Window, read_window

__all__ = [
    "ARCHITECTURE",
    "BLOCK",
    "CONFIG_FILE",
    "EXTRA_TABLES",
    "FIRST_TABLE",
    "HEAD",
    "KV_SCALES",
    "MODEL_TYPE",
    "Arrays",
    "BadCheckpoint",
    "Config",
    "NoWeights",
    "Quantisation",
    "Scheme",
    "PoolSplit",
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
    "gpu_schemes",
    "is_derived",
    "open_tensors",
    "quantisation_of",
    "read_config_file",
    "read_json",
    "read_window",
    "table_names",
    "tensor_shapes",
    "weight_files",
    "with_overrides",
]
