"""`make gpu-check`: what a few minutes on a GPU or a TPU can tell, in stages. It needs no network and no weights."""
