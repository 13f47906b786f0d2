"""Executes a compiled partition: the step table, the native driver and the thread pool."""
