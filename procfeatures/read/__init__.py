"""Tables to tensors, with no processor."""
