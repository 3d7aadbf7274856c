"""The options that every session of ours starts from."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import onnxruntime

CPU_PROVIDER, CUDA_PROVIDER = "CPUExecutionProvider", "CUDAExecutionProvider"
_FATAL_ONLY = 4


def silent_options(weights_folder: Path | None = None) -> Any:
    """A model that is passed as bytes finds its external weights in `weights_folder`."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    if weights_folder:
        key = "session.model_external_initializers_file_folder_path"
        options.add_session_config_entry(key, str(weights_folder))
    return options


def frugal_options(weights_folder: Path | None = None, prepacks: bool = False) -> Any:
    """For a session that shares the machine with the model that it is compared with.

    Prepacking copies the weights. Without it, quantized products run in other, slower kernels.
    """
    options = silent_options(weights_folder)
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_session_config_entry("session.disable_prepacking", str(int(not prepacks)))
    return options
