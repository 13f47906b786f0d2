"""The layer over LLVM: its IR, typed values, the function builder, the target machine and the code cache."""
