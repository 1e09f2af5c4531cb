"""The one training loop and everything around it. Nothing here knows a model kind."""
