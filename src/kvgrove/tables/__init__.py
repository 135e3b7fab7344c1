"""The files of the commands that label a table: their input, and an output that can be resumed."""
