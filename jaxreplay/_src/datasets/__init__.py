"""Importers for offline datasets. Here a row is one entry of the arrays of a dataset."""
