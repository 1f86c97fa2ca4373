"""From a file's bytes to pixels. Start at `images.Photo`, which picks the format's reader."""
