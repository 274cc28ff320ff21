"""`kvdecode batch`: in a `job`, `source` reads the rows, `window` runs them, `output` keeps them.

`identity` says which `records` belong to a run, and `matching` finds the rows that they answer.
A table is read by `delimited` or `parquet`, and a `template` makes its prompts. Its records are a
`journal`, which `export` joins with the input's columns once every row has one.
"""
