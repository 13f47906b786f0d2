"""The implementation of each command, in a module of the command's name. `tenonrt_tools.cli` declares the options."""
