"""The typed graph: nodes, scopes, shape inference, function expansion, traversal and rewriting."""
