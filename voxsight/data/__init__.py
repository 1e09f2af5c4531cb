"""Data set tables, splits and the cache."""
