"""A sample's bytes to pixels."""
