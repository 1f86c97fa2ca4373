"""Bytes wherever they lie: URLs, retries and the caches."""
