"""The operators, a family a module. Importing this package fills `OPERATORS`."""
