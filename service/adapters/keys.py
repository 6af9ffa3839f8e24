"""The first letter of an annotation's key. The rest is its sighting id, review key or area id."""

EXAMPLE_PREFIX, REVIEW_PREFIX, AREA_PREFIX = "e", "r", "a"
