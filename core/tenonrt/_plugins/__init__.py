"""The contracts that plugins implement, and the registry of installed plugins."""
