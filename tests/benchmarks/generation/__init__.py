"""Times the prefill and decode of language models against onnxruntime."""
