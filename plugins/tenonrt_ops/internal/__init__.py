"""Internal passes that move string work to the edges of a graph, and the operators that only they emit."""
