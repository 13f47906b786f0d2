"""SHA-256 for short keys. `hashlib` hashes faster, but loading its OpenSSL takes milliseconds."""

from typing import TYPE_CHECKING

__all__ = ["sha256"]

if TYPE_CHECKING:
    from hashlib import sha256
else:
    try:
        from _sha2 import sha256
    except ImportError:  # A FIPS build omits CPython's own implementation.
        from hashlib import sha256
