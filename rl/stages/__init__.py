"""What happens to a batch between its play and its credit. `pipeline.py` puts the stages in order."""
