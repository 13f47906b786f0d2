"""Lowers loop IR expressions to LLVM IR. Every kernel generator builds on it."""
