"""Several engines on Ray. Import a module that uses Ray only inside `session.ray_session`."""
