"""Model execution for the service: batching, Ray Serve and the text encoder process."""
