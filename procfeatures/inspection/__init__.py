"""Looking at a processed dataset before training on it."""
