"""The experiments of docs/results.md. They use the package as any user would, and are not installed with it."""
