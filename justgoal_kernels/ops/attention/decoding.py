"""Few queries against a cache, which is one key longer at every token."""

from .reference import Forward

FEW_QUERIES = "one query against more keys, or up to 16 against 1,024 or more"
CACHE_AXES = {"key": -2, "value": -2, "attn_mask": -1}


def is_decoding(length: int, key_length: int) -> bool:
    return key_length > 1 if length == 1 else length <= 16 and key_length >= 1024


def cache_length(a: Forward) -> int | None:
    batched = a.query.ndim == 4 and a.key.ndim == 4
    return a.key.shape[2] if batched and is_decoding(a.query.shape[2], a.key.shape[2]) else None
