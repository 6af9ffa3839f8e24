"""Versioned vocabulary snapshots: their storage, history, tree invariants and seeding."""
