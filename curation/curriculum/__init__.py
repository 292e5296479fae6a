"""Building a curriculum from what was mined and labelled."""
