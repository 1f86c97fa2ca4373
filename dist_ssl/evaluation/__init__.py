"""Features of a trained backbone, and what is done with them."""
