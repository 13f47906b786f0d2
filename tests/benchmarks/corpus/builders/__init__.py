"""One module for each group of models. Each builder imports its own libraries, so a cached model needs none."""
