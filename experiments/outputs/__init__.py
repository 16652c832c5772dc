"""What the commands show and write for people and for other programs."""
