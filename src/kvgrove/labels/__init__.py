"""Labelling: questions and templates over many records, their rows, frames and the report."""
