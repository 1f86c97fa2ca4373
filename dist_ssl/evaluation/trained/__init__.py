"""Opening and exporting a trained backbone."""
