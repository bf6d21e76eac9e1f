"""What is read around each drawn transition."""
