"""What a data set holds: sources, shards, indexes, manifests and packing."""
