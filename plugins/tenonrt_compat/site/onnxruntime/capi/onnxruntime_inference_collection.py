"""Where onnxruntime defines its public classes."""

from .. import *
from .. import InferenceSession

Session = InferenceSession
