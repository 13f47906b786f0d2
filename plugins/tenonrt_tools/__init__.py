"""The `tenonrt` command, and batch scoring.

`cli` parses the command line, `commands` implements each command, and `inputs` builds a model's feeds. The modules at
this level are shared by those packages and by `batch`.
"""
