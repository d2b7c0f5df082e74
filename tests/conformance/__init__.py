"""Whole families of processors and models against their oracles. `make conformance` runs them all."""
