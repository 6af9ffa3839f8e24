"""The outbox of webhook events."""
