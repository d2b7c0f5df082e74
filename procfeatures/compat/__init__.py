"""Private names and global state of the libraries underneath."""
