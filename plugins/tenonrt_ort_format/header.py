"""What identifies a `.ort` file."""

IDENTIFIER = b"ORTM"
VERSION = 6
