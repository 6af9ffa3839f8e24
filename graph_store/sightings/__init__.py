"""Stored sightings, their queries and their nearest-neighbour index."""
