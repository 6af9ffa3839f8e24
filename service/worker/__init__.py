"""From sightings to classes: cluster, name, commit."""
