"""All uses of the private names and global state of the libraries that procfeatures builds on."""
