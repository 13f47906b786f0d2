"""Operators with subgraphs. The core plans each subgraph and passes it to the operator as a callable."""
