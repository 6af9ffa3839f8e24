"""Labelled and unlabelled imagery for training and evaluation."""
