"""onnxruntime's tools for transformers. All but `io_binding_helper` come from its wheel."""

import os
import sys

from .. import _wheel_directory

if _wheel_directory:
    __path__.append(os.path.join(_wheel_directory, "transformers"))
    sys.path.append(__path__[-1])  # Those modules import each other by top-level names.
