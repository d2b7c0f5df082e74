"""Quicker ways to a processor's own outputs, behind one base class."""
