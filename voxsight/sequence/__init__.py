"""Predicting a class or a number from a sequence of visits."""
