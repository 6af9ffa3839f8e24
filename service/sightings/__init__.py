"""Selection, cropping and embedding of the sightings that go to the buffer."""
