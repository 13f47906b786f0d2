"""Text generation: operators that call a decoder subgraph once for each token."""
