"""The directory that `install` puts on the path."""
