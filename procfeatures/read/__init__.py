"""Reading Arrow tables as tensors. Nothing here calls a processor."""
