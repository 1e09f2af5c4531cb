"""The report page and the plots that all model kinds share."""
