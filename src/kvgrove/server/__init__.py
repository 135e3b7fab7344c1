"""The HTTP server behind `kvgrove serve`. Needs the `server` extra."""
