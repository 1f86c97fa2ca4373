"""One update, and what it needs. Knows nothing of files, signals or a job's life."""
