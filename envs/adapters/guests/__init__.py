"""Programs for `envs.runtime.guest`. They run in another interpreter, so they import one another by relative names."""
