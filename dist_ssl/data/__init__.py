"""Finding, indexing, ordering and decoding samples."""
