"""Readers of measured data.

A user's table travels one way. It is read (`sheets`, `workbooks`), then cleaned (`margins`, `numerals`, `tables`), and
then encoded (`inputs`, `encoding`). No stage changes what an earlier one made.
"""
