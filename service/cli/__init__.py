"""The `hsgdet` command line."""
