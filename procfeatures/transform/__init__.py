"""Turns source rows into validated Arrow tables of the processor's outputs."""
