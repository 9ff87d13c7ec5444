"""The machinery that the families of operators share."""
