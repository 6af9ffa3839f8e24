"""Background jobs: their queue, leases and results."""
