"""What `experiments.inspect` looks at, and the problems that it can name."""
