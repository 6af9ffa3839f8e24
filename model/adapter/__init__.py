"""The few-shot adapter: its weights and its training."""
