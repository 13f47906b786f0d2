"""The test suite. It mirrors the source tree; see docs/contributing.md."""
