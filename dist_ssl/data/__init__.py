"""From files to batches: what a data set holds, its pixels, their views, and their loading."""
