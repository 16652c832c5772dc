"""Attention: `paged` over the sampler's cache, and `tree` over the update's shared prefixes.

Both hand their work to a `kernel`. `xla` runs on every device, and holds no mask of all queries by all keys. The
others (`triton`, `cudnn`, `splash` and `tpu_paged`) may be faster, and are used only after a `trial` against it.
"""
