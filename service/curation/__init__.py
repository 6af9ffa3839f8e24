"""Class evidence, listing, teaching and import, for the API and the CLI."""
