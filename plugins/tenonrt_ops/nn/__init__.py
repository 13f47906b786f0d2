"""Neural network layers: activations, convolution, pooling, normalization, recurrence and losses."""
