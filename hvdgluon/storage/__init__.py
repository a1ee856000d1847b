"""Bytes on disk: the value codec, archives, the cache folder and the one atomic write."""
