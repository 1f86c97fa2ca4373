"""A backbone's features over a data set: scores and embeddings."""
