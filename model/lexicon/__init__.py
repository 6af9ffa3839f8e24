"""The words that discovered classes are named with, and their is-a paths."""
