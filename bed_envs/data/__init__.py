"""Readers of measured data.

A user's table travels one way. It is read (`sheets`, `workbooks`), then cleaned (`margins`, `numerals`, `tables`;
for past cases also `measurements` and `labels`), and then encoded (`inputs`, `encoding`). No stage changes what an
earlier one made. `cases`, `items`, `neighbours` and `assays` say what a cleaned table's columns mean to one task.
"""
