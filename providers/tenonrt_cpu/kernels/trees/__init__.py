"""Tree ensembles: traversal for any tree, and branchless evaluation for small ones."""
