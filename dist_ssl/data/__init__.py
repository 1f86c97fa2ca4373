"""Finding, indexing, ordering and decoding samples. Loader workers import no torch."""
