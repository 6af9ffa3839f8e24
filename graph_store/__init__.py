"""Vocabulary tables and versions, the unknown buffer, and clustering."""
