"""Webhooks for a new class and a finished job."""
