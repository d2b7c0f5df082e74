"""Finds a function whose outputs depend on earlier batches, by processing a few batches again.

A function's variables may describe something that we cannot see or put back, such as a database or a reader's position.
So entries are tried freely only if all of its state is in memory that we can put back (`own_memory.py`). Otherwise the
outputs must first look wrong (`possible_store.py`), and the slots that a trial fills stay taken. A variable that may
say how something else is set is left as the function sets it (`change_history.py`).

Workers also process a few of each other's batches, and compare their outputs (`other_workers.py`).
"""
