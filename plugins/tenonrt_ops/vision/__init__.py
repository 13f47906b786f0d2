"""Image operators: resizing, grid sampling, region pooling, non-maximum suppression and decoding."""
