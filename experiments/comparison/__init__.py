"""The parts of `experiments.compare`: its arms, their runs, and the tables and plots of their results."""
