"""Augmentation: `geometry` runs in loader workers on one image, `colour` on the device."""
