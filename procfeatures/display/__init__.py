"""`show`: rows as the model will get them."""
