"""Loop IR passes that reduce kernel launches or memory traffic. `tenonrt_cuda.compiler` gives their order."""
