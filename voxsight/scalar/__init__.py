"""Predicting a class or a number from images and table columns."""
