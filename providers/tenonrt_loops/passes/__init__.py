"""Target-independent passes on the tensor IR and the loop IR."""
