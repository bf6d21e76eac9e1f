"""Importers for offline datasets.

A row is one entry of a dataset's arrays. A part is one of the episodes, mappings or files that the
caller passed in a list. An importer looks up each part's arrays (`fields`), finds where episodes
end (`terminations`, `markers`, `jumps`), checks for known logging faults (`alignment`, `resets`),
turns rows into transitions (`rows`) and writes those into a new state (`filling`).
"""
