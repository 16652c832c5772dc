"""What a workdir records of its run, and the checks that let only that run go on in it."""
