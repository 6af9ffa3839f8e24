"""The subcommands of `hsgdet`. Each imports what it runs late, so that all start quickly."""
