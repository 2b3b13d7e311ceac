"""Splits in which a record's side depends on that record alone.

A shuffled or stratified split would let one added record move others in or out of training, and the guarantee covers
a change of one record only.
"""

import hashlib
import hmac

#: The split that each usual name stands for.
SPLITS = {
    **dict.fromkeys(("train", "training"), "training"),
    **dict.fromkeys(("val", "valid", "validation"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def is_held_out(identifier: str, fraction: float, key: str) -> bool:
    """True for about `fraction` of all identifiers. Another `key` gives an independent choice."""
    digest = hmac.digest(key.encode(), identifier.encode(errors="backslashreplace"), hashlib.sha256)
    return int.from_bytes(digest[:8]) < fraction * 2**64
