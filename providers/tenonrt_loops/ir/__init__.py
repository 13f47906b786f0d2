"""The tensor IR and the loop IR, with their printers, verifiers and loop transformations."""
