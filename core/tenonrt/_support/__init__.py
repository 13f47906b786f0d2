"""Process-level support code with no knowledge of models: files, forks, garbage collection and liveness."""
