"""Finds a function whose outputs depend on earlier batches, by processing a few batches again.

A function's variables may describe something that we cannot see or put back, such as a database or a reader's position.
So no trial undoes what the function does to them. A trial makes one small change, and takes only that change back.
"""
