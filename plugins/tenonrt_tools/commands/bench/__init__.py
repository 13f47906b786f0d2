"""`tenonrt bench`. Each runtime's worker process imports this package, so it must import no library."""
