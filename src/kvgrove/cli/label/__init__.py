"""The commands that label a table, `fill` and `ask`, and `fit`, which learns from one."""
