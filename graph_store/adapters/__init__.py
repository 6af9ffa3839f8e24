"""The adapter in the store: its weights, its training inputs, and what each training achieved."""
