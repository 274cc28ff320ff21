"""`kvdecode batch`: `rows` reads the input, `window` runs it, and `output` keeps the results.

`identity` says which `records` belong to a run, and `matching` finds the rows that they answer.
"""
